use std::fmt;
use std::path::{Path, PathBuf};

use crate::text::printable;

/// What is wrong with a config file, where, and what to write instead.
///
/// It displays as one line, and quotes neither the file nor a value that could be a secret.
#[derive(Debug, thiserror::Error)]
pub struct ConfigError {
    file: Option<PathBuf>,
    line: Option<usize>,
    key: Option<String>,
    problem: String,
}

impl ConfigError {
    /// The line, from 1. For a missing key it is the line of its table.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    /// The dotted key, such as `consumers.billing.retry.attempts`. A list's items count from 0, as in `routes[0]`.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    pub(super) fn new(problem: impl Into<String>) -> Self {
        Self { file: None, line: None, key: None, problem: problem.into() }
    }

    pub(super) fn in_file(self, path: &Path) -> Self {
        Self { file: Some(path.to_owned()), ..self }
    }

    pub(super) fn at(self, text: &[u8], offset: Option<usize>) -> Self {
        let line = offset.map(|offset| 1 + text.iter().take(offset).filter(|&&byte| byte == b'\n').count());
        Self { line, ..self }
    }

    pub(super) fn for_key(self, path: &[Step]) -> Self {
        let parts = path.iter().enumerate().map(|(depth, step)| match step {
            Step::Key(key) if depth == 0 => as_written(key),
            Step::Key(key) => format!(".{}", as_written(key)),
            Step::Item(index) => format!("[{index}]"),
        });
        Self { key: (!path.is_empty()).then(|| parts.collect()), ..self }
    }
}

fn as_written(key: &str) -> String {
    let is_bare = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if is_bare { key.to_owned() } else { format!("\"{key}\"") }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.file.as_ref().map(|file| file.display().to_string());
        let place: Vec<_> = file.into_iter().chain(self.line.map(|line| format!("line {line}"))).collect();
        // The problem reads on from the key or, without one, from the place.
        let subject = match &self.key {
            Some(key) if place.is_empty() => format!("`{key}`"),
            Some(key) => format!("{}: `{key}`", place.join(", ")),
            None if place.is_empty() => "the config".to_owned(),
            None => place.join(", "),
        };
        f.write_str(&printable(&format!("{subject} {}", self.problem)))
    }
}

/// One level of the way to a setting.
#[derive(Clone)]
pub(super) enum Step {
    Key(String),
    Item(usize),
}

impl From<&str> for Step {
    fn from(key: &str) -> Self {
        Self::Key(key.to_owned())
    }
}

impl From<usize> for Step {
    fn from(index: usize) -> Self {
        Self::Item(index)
    }
}

/// A bad setting whose line is not yet known. The problem reads on from the key.
pub(super) struct Mistake {
    pub path: Vec<Step>,
    pub problem: String,
}

impl Mistake {
    pub fn new(dotted_key: &str, problem: impl Into<String>) -> Self {
        // The keys of this one table have dots of their own.
        let parts = if dotted_key.starts_with("kafka.properties.") { 3 } else { usize::MAX };
        let path = dotted_key.splitn(parts, '.').filter(|part| !part.is_empty());
        Self { path: path.map(|part| part.trim_matches('"').into()).collect(), problem: problem.into() }
    }

    pub fn under(mut self, section: &str, entry: impl Into<Step>) -> Self {
        self.path.splice(..0, [section.into(), entry.into()]);
        self
    }
}

impl From<steadfast::Error> for Mistake {
    fn from(error: steadfast::Error) -> Self {
        match error {
            // In a file the name is the table's own key.
            steadfast::Error::Setting { key, problem } if key == "name" => {
                Self::new("", format!("has a name that {problem}"))
            }
            steadfast::Error::Setting { key, problem } => Self::new(&key, problem),
            other => Self::new("", format!("cannot be used: {other}")),
        }
    }
}
