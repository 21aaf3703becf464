//! The parsed TOML, which knows where each key was written.

use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;
use toml::Spanned;
use toml::de::{DeArray, DeTable, DeValue, Deserializer};

use super::{ConfigError, Mistake, Step, schema, wording};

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

    pub fn file(&self) -> Result<schema::File, ConfigError> {
        // The library's table refuses keys that it does not know, so this one is read apart.
        let mut root = self.root.clone();
        if let Some(DeValue::Table(downstreams)) = root.get_mut().get_mut("downstreams").map(Spanned::get_mut) {
            for (_, downstream) in downstreams.iter_mut() {
                if let DeValue::Table(downstream) = downstream.get_mut() {
                    downstream.remove("health_check");
                }
            }
        }
        let file = self.deserialize(root)?;
        Ok(schema::File { health_checks: self.deserialize(self.root.clone())?, ..file })
    }

    fn deserialize<T: DeserializeOwned>(&self, root: Spanned<DeTable<'a>>) -> Result<T, ConfigError> {
        serde_path_to_error::deserialize(Deserializer::from(root)).map_err(|error| {
            let steps = error.path().iter().filter_map(|segment| match segment {
                Segment::Map { key } => Some(Step::Key(key.clone())),
                Segment::Seq { index } => Some(Step::Item(*index)),
                _ => None,
            });
            self.locate(wording::mismatch(steps.collect(), error.inner().message()))
        })
    }

    /// Points at the mistake's key or, if that was not written, at the nearest table around it.
    pub fn locate(&self, mistake: Mistake) -> ConfigError {
        let offset = self.walk(&mistake.path).last().map(|&(offset, _)| offset);
        ConfigError::new(mistake.problem).at(self.text.as_bytes(), offset).for_key(&mistake.path)
    }

    /// The string, or list of strings, at this path.
    pub fn strings(&self, path: &[&str]) -> Vec<&str> {
        let path: Vec<_> = path.iter().copied().map(Step::from).collect();
        match self.walk(&path).get(path.len().saturating_sub(1)) {
            Some((_, DeValue::Array(items))) => items.iter().filter_map(|item| item.get_ref().as_str()).collect(),
            Some((_, DeValue::String(text))) => vec![text],
            _ => Vec::new(),
        }
    }

    /// The offset and value of each step along the path, for as far as it exists.
    fn walk(&self, path: &[Step]) -> Vec<(usize, &DeValue<'a>)> {
        let (mut table, mut items) = (Some(self.root.get_ref()), None::<&DeArray<'a>>);
        let steps = path.iter().map_while(|step| {
            let (offset, value) = match step {
                Step::Key(key) => table?.get_key_value(key.as_str()).map(|(key, value)| (key.span().start, value))?,
                Step::Item(index) => items?.get(*index).map(|item| (item.span().start, item))?,
            };
            (table, items) = (value.get_ref().as_table(), value.get_ref().as_array());
            Some((offset, value.get_ref()))
        });
        steps.collect()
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
fn path_at(table: &DeTable<'_>, offset: usize) -> Option<Vec<Step>> {
    table.iter().find_map(|(key, value)| {
        let holds = key.span().end <= value.span().start && (value.span().start..=value.span().end).contains(&offset);
        let mut path = path_within(value.get_ref(), offset).or(holds.then(Vec::new))?;
        path.insert(0, Step::Key(key.get_ref().to_string()));
        Some(path)
    })
}

fn path_within(value: &DeValue<'_>, offset: usize) -> Option<Vec<Step>> {
    let DeValue::Array(items) = value else { return path_at(value.as_table()?, offset) };
    items.iter().enumerate().find_map(|(index, item)| {
        let mut path = path_within(item.get_ref(), offset)?;
        path.insert(0, Step::Item(index));
        Some(path)
    })
}
