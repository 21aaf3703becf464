//! The parsed TOML, which knows where each key was written.

use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use super::{ConfigError, Mistake, wording};

pub(super) struct Document<'a> {
    text: &'a str,
    root: Spanned<DeTable<'a>>,
}

impl<'a> Document<'a> {
    pub fn parse(text: &'a str) -> Result<Self, ConfigError> {
        let (root, errors) = DeTable::parse_recoverable(text);
        // The parser works in passes, and what it finds after the first mistake is often only an effect of it.
        let Some(error) = errors.iter().min_by_key(|error| offset_of(error).unwrap_or(usize::MAX)) else {
            return Ok(Self { text, root });
        };
        let offset = offset_of(error);
        let path = offset.and_then(|offset| path_at(root.get_ref(), offset)).unwrap_or_default();
        let problem = wording::syntax(error.message(), offset.map_or("", |offset| line_at(text, offset)));
        Err(ConfigError::new(problem).at(text.as_bytes(), offset).for_key(&path))
    }

    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T, ConfigError> {
        serde_path_to_error::deserialize(Deserializer::from(self.root.clone())).map_err(|error| {
            let keys = error.path().iter().filter_map(|segment| match segment {
                Segment::Map { key } => Some(key.clone()),
                _ => None,
            });
            self.locate(wording::mismatch(keys.collect(), error.inner().message()))
        })
    }

    /// Points at the mistake's key or, if that was not written, at the nearest table around it.
    pub fn locate(&self, mistake: Mistake) -> ConfigError {
        let offset = self.walk(&mistake.path).last().map(|(offset, _)| offset);
        ConfigError::new(mistake.problem).at(self.text.as_bytes(), offset).for_key(&mistake.path)
    }

    /// The string, or list of strings, at this path.
    pub fn strings(&self, path: &[&str]) -> Vec<&str> {
        match self.walk(path).last() {
            Some((_, DeValue::Array(items))) => items.iter().filter_map(|item| item.get_ref().as_str()).collect(),
            Some((_, DeValue::String(text))) => vec![text],
            _ => Vec::new(),
        }
    }

    /// The offset and value of each key along the path, for as far as it exists.
    fn walk(&self, path: &[impl AsRef<str>]) -> impl Iterator<Item = (usize, &DeValue<'a>)> {
        path.iter().scan(Some(self.root.get_ref()), |table, name| {
            let (key, value) = (*table)?.get_key_value(name.as_ref())?;
            *table = value.get_ref().as_table();
            Some((key.span().start, value.get_ref()))
        })
    }
}

fn offset_of(error: &toml::de::Error) -> Option<usize> {
    error.span().map(|span| span.start)
}

fn line_at(text: &str, offset: usize) -> &str {
    let start = text.get(..offset).and_then(|before| before.rfind('\n')).map_or(0, |newline| newline + 1);
    text[start..].lines().next().unwrap_or_default()
}

/// The innermost key whose value holds this offset. The parser bounds the depth.
fn path_at(table: &DeTable<'_>, offset: usize) -> Option<Vec<String>> {
    table.iter().find_map(|(key, value)| {
        let holds = key.span().end <= value.span().start && (value.span().start..=value.span().end).contains(&offset);
        let inner = value.get_ref().as_table().and_then(|table| path_at(table, offset));
        let mut path = inner.or(holds.then(Vec::new))?;
        path.insert(0, key.get_ref().to_string());
        Some(path)
    })
}
