//! The stream of calls, transitions and dead letters.

use steadfast::testing::TestMessage;
use steadfast::{Event, Events, Failure, Fallback, Handler};

use crate::rig::*;

async fn story(mut events: Events) -> Vec<String> {
    let mut story = Vec::new();
    while let Some(event) = events.next().await {
        story.push(match event {
            Event::Call { message, route, attempt, took, result, .. } => {
                format!("{} {route} #{attempt} {took:?} {result:?}", message.origin)
            }
            Event::Breaker { downstream, to, .. } => format!("{downstream} {to:?}"),
            Event::DeadLetter { message, cause, .. } => format!("{} dead: {}", message.origin, cause.reason),
            other => format!("{other:?}"),
        });
    }
    story
}

#[tokio::test(start_paused = true)]
async fn they_tell_what_happened_in_order_and_end_with_the_consumer() {
    let rig = Rig::new(Mode::Keyed);
    ["ok", "bad", "rejected"].into_iter().for_each(|name| rig.publish(TestMessage::new(name).key("a")));
    let consumer = rig.consumer().retry(hasty().attempts(1)).fallback(Fallback::new(Handler::raw(async |_| Ok(()))));
    let outage = rig.began..rig.began + secs(2);
    let running = rig.start(consumer, move |message| async move {
        down_during(outage, unavailable).await?;
        if named("rejected")(&message) { Err(Failure::reject("no")) } else { fail_bad(message).await }
    });
    let (monitor, story) = (running.monitor.clone(), tokio::spawn(story(running.monitor.events())));
    rig.drains_within(secs(60)).await;
    tokio::time::sleep(ms(1)).await;
    running.stop().await.unwrap();
    let story = story.await.unwrap();
    let outcomes = Vec::from_iter(story.iter().map(|line| line.rsplit(' ').next().unwrap()));
    let expected = r#"Failed("503") Open HalfOpen Succeeded Closed Failed("500") Degraded Rejected("no") rejected"#;
    assert_eq!(outcomes.join(" "), expected, "{story:#?}");
    assert_eq!(story[0], r#"memory/0@0 billing #1 10ms Failed("503")"#);
    assert!(story[6].starts_with("memory/0@1 billing fallback 1"));
    assert!(monitor.events().next().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn a_listener_that_falls_behind_is_told_and_holds_up_nothing() {
    let rig = Rig::new(Mode::Queue);
    rig.burst("ok", 20_000);
    let runner = rig.consumer().raw(async |_| Ok(()));
    let events = runner.monitor().events();
    runner.run_until(rig.broker.drained()).await.unwrap();
    let story = story(events).await;
    assert_eq!((&*story[0], story.len()), ("Missed(3616)", 16_385));
}
