use std::ops::{Add, AddAssign, Sub, SubAssign};

/// An amount of buffer, which is bounded in two ways at once. Subtraction stops at zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Weight {
    pub messages: usize,
    pub bytes: usize,
}

impl Weight {
    pub fn of_one(bytes: usize) -> Self {
        Self { messages: 1, bytes }
    }

    /// One of `parts` equal parts, rounded up.
    pub fn part(self, parts: usize) -> Self {
        Self { messages: self.messages.div_ceil(parts), bytes: self.bytes.div_ceil(parts) }
    }

    pub fn min(self, other: Self) -> Self {
        Self { messages: self.messages.min(other.messages), bytes: self.bytes.min(other.bytes) }
    }

    pub fn reaches(self, bound: Self) -> bool {
        self.messages >= bound.messages || self.bytes >= bound.bytes
    }

    pub fn exceeds(self, bound: Self) -> bool {
        self.messages > bound.messages || self.bytes > bound.bytes
    }

    pub fn has_room(self) -> bool {
        self.messages > 0 && self.bytes > 0
    }
}

impl Add for Weight {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { messages: self.messages + other.messages, bytes: self.bytes + other.bytes }
    }
}

impl Sub for Weight {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { messages: self.messages.saturating_sub(other.messages), bytes: self.bytes.saturating_sub(other.bytes) }
    }
}

impl AddAssign for Weight {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Weight {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}
