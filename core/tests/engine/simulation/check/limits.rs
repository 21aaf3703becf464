//! Bulkheads, rates, pauses and budgets are never passed.

use std::collections::BTreeMap;
use std::time::Duration;

use steadfast::testing::Call;
use tokio::time::Instant;

use crate::rig::{ms, peak};
use crate::simulation::journal::{Limited, Run, Station};
use crate::simulation::layout::Limits;
use crate::simulation::plan::Plan;

/// A rate may catch up on this much, since timers wake late.
const SLACK: Duration = ms(20);

pub fn check(plan: &Plan, run: &Run) {
    for downstream in 0..plan.layout.downstreams.len() {
        let goes_there =
            |station| matches!(station, Station::Route(at) if plan.layout.routes[at].downstream == downstream);
        let own = run.calls().filter(|(_, visit)| visit.place == 0 && goes_there(visit.station)).map(|(call, _)| call);
        let mut calls: Vec<&Call> = own.chain(run.neighbour.calls.iter().filter(|_| downstream == 0)).collect();
        calls.sort_by_key(|call| call.started);
        stay_within_limits(run, Limited::Downstream(downstream), &calls);
        slow_downs_are_heeded(run, downstream, &calls);
    }
    for (number, route) in plan.layout.routes.iter().enumerate() {
        let mut tenants = BTreeMap::<_, Vec<_>>::new();
        for (call, visit) in run.calls_of(number) {
            assert!(visit.of <= route.batch.map_or(1, |batch| batch.size), "a batch had {} messages", visit.of);
            tenants.entry(plan.arrival(&call.message.payload).map(|(_, sent)| sent.tenant)).or_default().push(call);
        }
        if route.tenants.is_some() {
            tenants.values().for_each(|calls| stay_within_limits(run, Limited::TenantsOf(number), calls));
        }
        for place in 0..route.fallbacks.len() {
            let calls =
                run.calls().filter(|(_, visit)| visit.place == 0 && visit.station == Station::Fallback(number, place));
            let most = plan.layout.downstreams[route.downstream].concurrency;
            assert!(peak(calls.map(|(call, _)| call)) <= most, "a fallback's bulkhead was passed");
        }
        retries_stay_within_budget(plan, run, number);
    }
}

/// The calls are in the order in which they started.
fn stay_within_limits(run: &Run, of: Limited, calls: &[&Call]) {
    let mut changes = run.journal.limits.iter().filter(|(_, limited, _)| *limited == of).peekable();
    let (mut limits, mut ends) = (Limits { concurrency: None, rate: None }, Vec::<Instant>::new());
    let mut paid_until = run.began;
    for call in calls {
        while let Some(&(_, _, changed)) = changes.next_if(|(at, ..)| *at < call.started || *at == run.began) {
            (limits, paid_until) = (changed, run.began);
        }
        ends.extend(call.ended);
        ends.retain(|&ended| ended > call.started);
        // A call that starts in the instant of a change may be under either limit.
        if changes.peek().is_some_and(|(at, ..)| *at == call.started) {
            continue;
        }
        let at = call.started - run.began;
        assert!(limits.concurrency.is_none_or(|most| ends.len() <= most), "{of:?} passed its bulkhead at {at:?}");
        if let Some(rate) = limits.rate {
            assert!(paid_until <= call.started + SLACK, "{of:?} passed its rate at {at:?}");
            paid_until = paid_until.max(call.started) + Duration::from_secs_f64(rate.recip());
        }
    }
}

fn slow_downs_are_heeded(run: &Run, downstream: usize, calls: &[&Call]) {
    for (_, pause) in run.journal.slow_downs.iter().filter(|(asked, _)| *asked == downstream) {
        // A pause lasts no longer than its process.
        let end = run.journal.starts.iter().copied().filter(|&at| at >= pause.start).fold(pause.end, Ord::min);
        let early = calls.iter().find(|call| pause.start < call.started && call.started < end);
        assert!(early.is_none(), "a call began in the pause from {:?}", pause.start - run.began);
    }
}

fn retries_stay_within_budget(plan: &Plan, run: &Run, number: usize) {
    let route = &plan.layout.routes[number];
    // The halves of a batch are one retry, and a duplicate earns its share with no call to show for it.
    let Some((share, floor)) = route.budget.filter(|_| route.batch.is_none() && !plan.settings.dedup) else { return };
    let (mut earned, mut retries, mut first_retry) = (0.0, 0.0, None);
    for (call, _) in run.calls_of(number) {
        if call.attempt == 1 {
            earned += share;
            continue;
        }
        retries += 1.0;
        // The budget is spent on joining the line, which is some time after the first failure.
        let since = *first_retry.get_or_insert_with(|| {
            run.calls_of(number).filter(|(call, _)| !call.succeeded).filter_map(|(call, _)| call.ended).min().unwrap()
        });
        let allowed = earned + floor * (call.started - since).as_secs_f64() + run.journal.starts.len() as f64;
        assert!(retries <= allowed + 0.01, "route {number} passed its budget at {:?}", call.started - run.began);
    }
}
