use std::future::Future;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;

use crate::adapter::{Profile, Source};
use crate::dedup::Store;
use crate::route::Policies;
use crate::settings::{check_duration, check_name};
use crate::{
    Buffer, DeadLetters, Dedup, Downstream, Error, Failure, Fallback, Handler, Message, Order, Retry, Route, Runner,
    Tenants, Unrouted,
};

const MOST_ROUTES: usize = 100;

/// Builds a consumer: a name, a source, any settings, and last the handler.
#[derive(Debug)]
#[must_use]
pub struct Consumer<S> {
    pub(crate) source: S,
    pub(crate) settings: Settings,
}

#[derive(Debug)]
pub(crate) struct Settings {
    pub name: String,
    pub policies: Policies,
    pub routes: Vec<Route>,
    pub order: Option<Order>,
    pub dedup: Option<Dedup>,
    pub dead_letters: DeadLetters,
    pub buffer: Buffer,
    pub grace: Duration,
}

/// What takes the messages that no route does.
pub(crate) enum Rest {
    Handler(Handler),
    Unrouted(Unrouted),
}

impl Settings {
    /// The stores of all its inbox handlers.
    pub fn inboxes<'a>(&'a self, rest: &'a Rest) -> impl Iterator<Item = &'a Arc<dyn Store>> {
        let own = match rest {
            Rest::Handler(handler) => Some(handler),
            Rest::Unrouted(_) => None,
        };
        let policies = self.routes.iter().map(|route| &route.policies).chain([&self.policies]);
        let fallbacks = policies.flat_map(|policies| &policies.fallbacks).map(|fallback| &fallback.handler);
        let handlers = own.into_iter().chain(self.routes.iter().map(|route| &route.handler)).chain(fallbacks);
        handlers.filter_map(|handler| Some(&handler.inbox.as_ref()?.0))
    }
}

impl<S: Source> Consumer<S> {
    /// A consumer with retries, a breaker, a bulkhead and dead letters. Replicas of it must use the same name.
    pub fn new(name: impl Into<String>, source: S) -> Self {
        let settings = Settings {
            name: name.into(),
            policies: Policies::default(),
            routes: Vec::new(),
            order: None,
            dedup: None,
            dead_letters: DeadLetters::default(),
            buffer: Buffer::default(),
            grace: Duration::from_secs(20),
        };
        Self { source, settings }
    }

    /// How failed messages are retried.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.settings.policies.retry = Some(retry);
        self
    }

    /// The bulkhead and breaker that calls go through. By default the consumer has one of its own.
    pub fn downstream(mut self, downstream: Downstream) -> Self {
        self.settings.policies.downstream = Some(downstream);
        self
    }

    /// Makes tenants take turns, each within limits of its own.
    pub fn tenants(mut self, tenants: Tenants) -> Self {
        self.settings.policies.tenants = Some(tenants);
        self
    }

    /// Adds a fallback to the chain of the consumer's own handler.
    pub fn fallback(mut self, fallback: Fallback) -> Self {
        self.settings.policies.fallbacks.push(fallback);
        self
    }

    /// Adds a route. The consumer's own handler gets what no route takes; or end with [`unrouted`](Self::unrouted).
    pub fn route(mut self, route: Route) -> Self {
        self.settings.routes.push(route);
        self
    }

    /// Which messages run one at a time.
    pub fn order(mut self, order: Order) -> Self {
        self.settings.order = Some(order);
        self
    }

    /// Drops messages whose id has already succeeded.
    pub fn dedup(mut self, dedup: Dedup) -> Self {
        self.settings.dedup = Some(dedup);
        self
    }

    /// Where dead letters go, who hears of them, and whether they hold their keys.
    pub fn dead_letters(mut self, dead_letters: DeadLetters) -> Self {
        self.settings.dead_letters = dead_letters;
        self
    }

    /// The most that is held in memory.
    pub fn buffer(mut self, buffer: Buffer) -> Self {
        self.settings.buffer = buffer;
        self
    }

    /// How long calls in progress get to finish at a stop or a rebalance; 20 s by default. Those cut off run again.
    /// A stop takes at most 5 s longer.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.settings.grace = grace;
        self
    }

    /// Handles each payload as JSON. One that does not decode is dead-lettered without a call.
    pub fn json<T, F, Fut>(self, handler: F) -> Runner
    where
        T: DeserializeOwned + Send + 'static,
        F: FnOnce(Message<T>) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.handler(Handler::json(handler))
    }

    /// Handles each message undecoded; see [`Message::payload`].
    pub fn raw<F, Fut>(self, handler: F) -> Runner
    where
        F: FnOnce(Message) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.handler(Handler::raw(handler))
    }

    /// Handles messages in any other form: decoded, in batches, on blocking threads or by a Tower service.
    pub fn handler(self, handler: Handler) -> Runner {
        Runner::new(self, Rest::Handler(handler))
    }

    /// Ends a consumer that has only its routes, with the rule for the messages that none of them takes.
    pub fn unrouted(self, rule: Unrouted) -> Runner {
        Runner::new(self, Rest::Unrouted(rule))
    }

    /// Checks the settings, and returns how the source behaves, with the order that applies.
    pub(crate) fn check(&self, rest: &Rest) -> Result<(Profile, Order), Error> {
        let Settings { name, policies, order, dedup, dead_letters, buffer, grace, .. } = &self.settings;
        check_name("name", name)?;
        policies.validate()?;
        self.check_routes(rest)?;
        if let Some(dedup) = dedup {
            dedup.validate()?;
            self.source.check_id(&dedup.parts).map_err(|problem| Error::setting("dedup", problem))?;
        } else if self.settings.inboxes(rest).next().is_some() {
            return Err(Error::setting("dedup", "is missing, and an inbox needs it; say what identifies a message"));
        }
        buffer.validate()?;
        check_duration("grace", *grace)?;
        let profile = self.source.profile(name)?;
        let order = order.unwrap_or(profile.waiting.default_order());
        if dead_letters.hold_keys && order == Order::None {
            return Err(Error::setting("dead_letters.hold_keys", "needs an order; set `order` to \"key\""));
        }
        for (reason, destination) in &dead_letters.by_reason {
            let checked = self.source.check_destination(name, destination);
            checked.map_err(|problem| Error::setting(format!("dead_letters.by_reason.{reason}"), problem))?;
        }
        Ok((profile, order))
    }

    fn check_routes(&self, rest: &Rest) -> Result<(), Error> {
        let Settings { name, routes, policies, .. } = &self.settings;
        match rest {
            Rest::Handler(handler) => handler.validate()?,
            Rest::Unrouted(_) if routes.is_empty() => {
                return Err(Error::setting(
                    "routes",
                    "is empty, so nothing would be handled; add a route or a handler",
                ));
            }
            Rest::Unrouted(_) if !policies.fallbacks.is_empty() => {
                return Err(Error::setting("fallbacks", "have no handler to stand in for; move them to a route"));
            }
            Rest::Unrouted(_) => {}
        }
        if routes.len() > MOST_ROUTES {
            return Err(Error::setting("routes", format!("has over {MOST_ROUTES}; join those of one downstream")));
        }
        routes.iter().enumerate().try_for_each(|(index, route)| {
            check_name("routes.name", &route.name)?;
            if route.name == *name || routes[..index].iter().any(|earlier| earlier.name == route.name) {
                let problem = format!("repeats {:?}; give the consumer and each route a name of its own", route.name);
                return Err(Error::setting("routes.name", problem));
            }
            route.validate().map_err(|error| error.under(&format!("routes.{}", route.name)))
        })
    }
}
