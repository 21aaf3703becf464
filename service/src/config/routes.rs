//! Lays out a consumer's handlers: its routes, its own, and the fallbacks of each.

use std::collections::BTreeSet;

use steadfast::{Downstream, Fallback, Handler, Route, Unrouted};

use super::conditions::Origins;
use super::{Downstreams, Mistake, Step, handler, schema};

/// A handler, with what its calls go through and what stands in for it.
pub(super) struct Chain {
    pub handler: Handler,
    pub downstream: Downstream,
    pub fallbacks: Vec<Fallback>,
}

pub(super) struct Layout<'a> {
    consumer: &'a str,
    /// The downstream that the consumer names, which its routes inherit.
    inherited: Option<String>,
    downstreams: &'a mut Downstreams,
    pub origins: Origins,
    pub summary: Vec<String>,
}

/// Whose handler is being built.
struct Owner {
    /// The name of its downstream, if it has one to itself.
    own_downstream: String,
    chosen_downstream: Option<String>,
    /// The start of its line in the summary.
    heading: String,
}

impl<'a> Layout<'a> {
    pub fn new(
        consumer: &'a str,
        inherited: Option<String>,
        origins: Origins,
        downstreams: &'a mut Downstreams,
    ) -> Result<Self, Mistake> {
        inherited.iter().try_for_each(|name| downstreams.find(name).map(drop))?;
        let summary = vec![format!("consumer {consumer}: {origins}")];
        Ok(Self { consumer, inherited, downstreams, origins, summary })
    }

    pub fn routes(&mut self, tables: Vec<schema::Route>) -> Result<Vec<Route>, Mistake> {
        let mut names = BTreeSet::from([self.consumer.to_owned()]);
        let routes = tables.into_iter().enumerate().map(|(index, table)| {
            let route = check_name(&table.name, &mut names).and_then(|()| self.route(table));
            route.map_err(|mistake| mistake.under("routes", index))
        });
        routes.collect()
    }

    fn route(&mut self, table: schema::Route) -> Result<Route, Mistake> {
        let schema::Route { name, when, http, downstream, retry, tenants, batch, fallbacks } = table;
        when.check(&self.origins)?;
        let owner = Owner {
            own_downstream: format!("{}.{name}", self.consumer),
            chosen_downstream: downstream.or_else(|| self.inherited.clone()),
            heading: format!("  route {name}: {}", when.words()),
        };
        let Chain { handler, downstream, fallbacks } = self.chain(&owner, http, batch, fallbacks)?;
        let mut route = when.apply(Route::new(name, handler)).downstream(downstream);
        route = retry.into_iter().fold(route, Route::retry);
        route = tenants.into_iter().fold(route, Route::tenants);
        Ok(fallbacks.into_iter().fold(route, Route::fallback))
    }

    pub fn own_handler(
        &mut self,
        http: schema::Http,
        batch: Option<schema::Batch>,
        fallbacks: Vec<schema::Fallback>,
        has_routes: bool,
    ) -> Result<Chain, Mistake> {
        // With no routes, one line says it all.
        let heading = self.summary.pop_if(|_| !has_routes).unwrap_or_else(|| "  anything else".to_owned());
        let (name, chosen_downstream) = (self.consumer, self.inherited.clone());
        self.chain(&Owner { own_downstream: name.to_owned(), chosen_downstream, heading }, http, batch, fallbacks)
    }

    pub fn unrouted(&mut self, rule: Unrouted) -> Unrouted {
        let fate = if rule == Unrouted::Skip { "skipped" } else { "dead letter" };
        self.summary.push(format!("  anything else -> {fate}"));
        rule
    }

    fn chain(
        &mut self,
        owner: &Owner,
        http: schema::Http,
        batch: Option<schema::Batch>,
        fallbacks: Vec<schema::Fallback>,
    ) -> Result<Chain, Mistake> {
        let (handler, call) = handler::build(http, batch, false)?;
        let chosen = owner.chosen_downstream.as_deref();
        let downstream = self.downstreams.take(chosen, &owner.own_downstream, Downstream::default())?;
        self.summary.push(line(&owner.heading, &call, chosen));
        let fallbacks = fallbacks.into_iter().enumerate().map(|(index, table)| {
            self.fallback(owner, &downstream, index + 1, table).map_err(|mistake| mistake.under("fallbacks", index))
        });
        Ok(Chain { handler, fallbacks: fallbacks.collect::<Result<_, _>>()?, downstream })
    }

    fn fallback(
        &mut self,
        owner: &Owner,
        behind: &Downstream,
        number: usize,
        table: schema::Fallback,
    ) -> Result<Fallback, Mistake> {
        let (handler, call) = handler::build(table.http, table.batch, true)?;
        let (chosen, limits) = (table.downstream.as_deref(), behind.status());
        if table.while_open && chosen.is_some() && chosen == owner.chosen_downstream.as_deref() {
            let problem = "is the handler's too, so it is open whenever `while_open` applies; name another, or none";
            return Err(Mistake::new("downstream", problem));
        }
        let own = Downstream::default().concurrency(limits.concurrency).timeout(limits.timeout);
        let downstream = self.downstreams.take(chosen, &format!("{}.fallback-{number}", owner.own_downstream), own)?;
        let (mut fallback, mut heading) =
            (Fallback::new(handler).downstream(downstream), format!("    fallback {number}"));
        if table.while_open {
            fallback = fallback.while_open();
            heading += ", also while the breaker is open";
        }
        self.summary.push(line(&heading, &call, chosen));
        Ok(fallback)
    }
}

fn line(heading: &str, call: &str, downstream: Option<&str>) -> String {
    format!("{heading} -> {call}{}", downstream.map(|name| format!(" (downstream {name})")).unwrap_or_default())
}

/// A dot or a space would make the names of its settings, downstream and fallbacks ambiguous.
fn check_name(name: &str, taken: &mut BTreeSet<String>) -> Result<(), Mistake> {
    if name.is_empty() || name.len() > 200 || name.contains(|c: char| c == '.' || c.is_whitespace() || c.is_control()) {
        return Err(Mistake::new("name", "must be 1 to 200 bytes with no dot or space, such as \"refunds\""));
    }
    if !taken.insert(name.to_owned()) {
        return Err(Mistake::new("name", "is taken; give the consumer and each of its routes a name of its own"));
    }
    Ok(())
}

/// The library names a route where the file counts them.
pub(super) fn by_position(mut mistake: Mistake, names: &[String]) -> Mistake {
    if let [Step::Key(section), route, _, ..] = &mut mistake.path[..]
        && section == "routes"
        && let Some(index) = names.iter().position(|name| matches!(route, Step::Key(key) if key == name))
    {
        *route = Step::Item(index);
    }
    mistake
}
