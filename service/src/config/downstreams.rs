//! Every downstream of a file, by name: those that it names, and those that a handler has to itself.

use std::collections::{BTreeMap, BTreeSet};

use steadfast::{Downstream, Error};

use super::{Mistake, schema};
use crate::HttpHandler;

#[derive(Debug, Default)]
pub(super) struct Downstreams {
    named: BTreeMap<String, Downstream>,
    own: BTreeMap<String, Downstream>,
    used: BTreeSet<String>,
    pub summary: Vec<String>,
}

impl Downstreams {
    pub fn new(tables: BTreeMap<String, Downstream>, mut checks: schema::HealthChecks) -> Result<Self, Mistake> {
        let mut downstreams = Self::default();
        for (name, table) in tables {
            let url = checks.downstreams.remove(&name).and_then(|table| table.health_check);
            downstreams.add(&name, table, url).map_err(|error| Mistake::from(error).under("downstreams", &*name))?;
        }
        Ok(downstreams)
    }

    fn add(&mut self, name: &str, mut downstream: Downstream, health_check: Option<String>) -> Result<(), Error> {
        downstream.validate()?;
        if let Some(url) = health_check {
            let http = HttpHandler::for_setting("health_check", &url)?;
            self.summary.push(format!("downstream {name}: health check GET {http}"));
            downstream = downstream.health_check(move || http.clone().check_health());
        }
        self.named.insert(name.to_owned(), downstream.name(name));
        Ok(())
    }

    pub fn find(&self, name: &str) -> Result<Downstream, Mistake> {
        self.named.get(name).cloned().ok_or_else(|| {
            let known: Vec<_> = self.named.keys().map(|name| format!("\"{name}\"")).collect();
            let remedy =
                if known.is_empty() { "remove this key".into() } else { format!("use {}", known.join(" or ")) };
            Mistake::new(
                "downstream",
                format!("names no downstream; add a [downstreams.NAME] table for it, or {remedy}"),
            )
        })
    }

    /// The downstream that was `chosen`, or else `own`. The library would make that one itself, but out of the admin
    /// server's reach.
    pub fn take(&mut self, chosen: Option<&str>, own_name: &str, own: Downstream) -> Result<Downstream, Mistake> {
        if let Some(name) = chosen {
            self.used.insert(name.to_owned());
            return self.find(name);
        }
        let problem = if self.named.contains_key(own_name) {
            format!("add downstream = \"{own_name}\" to use the one of that name, or rename one of them")
        } else if self.own.contains_key(own_name) {
            "name a downstream here, or rename the consumer or route".to_owned()
        } else {
            return Ok(self.own.entry(own_name.to_owned()).or_insert(own.name(own_name)).clone());
        };
        Err(Mistake::new(
            "",
            format!("would get a downstream of its own, but the name \"{own_name}\" is taken; {problem}"),
        ))
    }

    pub fn unused(&self) -> impl Iterator<Item = &str> {
        self.named.keys().filter(|name| !self.used.contains(*name)).map(String::as_str)
    }

    pub fn into_used(self) -> impl Iterator<Item = (String, Downstream)> {
        self.named.into_iter().filter(move |(name, _)| self.used.contains(name)).chain(self.own)
    }
}
