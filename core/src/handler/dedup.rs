//! What a store's answer means for a call.

use crate::dedup::Answer;
use crate::failure::Kind;
use crate::{Dedup, Failure, Message};

/// Fails unless the handler may run. `None` is the answer of a store that is down.
pub(super) async fn obey(dedup: &Dedup, message: &Message, answer: Option<Answer>) -> Result<(), Failure> {
    Err(match answer {
        Some(Answer::Granted) => return Ok(()),
        Some(Answer::Busy) => Failure(Kind::Busy),
        Some(Answer::Done(result)) => {
            if let Some(hook) = &dedup.on_duplicate {
                hook(message.clone(), result).await?;
            }
            Failure(Kind::Duplicate)
        }
        None => Failure(Kind::StoreDown),
    })
}
