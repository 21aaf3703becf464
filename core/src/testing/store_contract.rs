//! The contract that every dedup [`Store`] must keep, as a test for your own.
//!
//! ```
//! # use steadfast::{dedup::MemoryStore, testing::store_contract};
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() {
//! let store = MemoryStore::default();
//! store_contract::check(&store, &store.clone()).await.unwrap();
//! # }
//! ```

use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::guarantees::Violation;
use crate::dedup::Answer::{Busy, Done, Granted};
use crate::dedup::{Action, Answer, Key, MAX_BATCH, MAX_RESULT_BYTES, Request, Store};

const LONG: Duration = Duration::from_secs(600);
const HOLD: Action = Action::Hold(LONG);
/// Nothing has to happen within it, so a slow machine cannot fail the check.
const SHORT: Duration = Duration::from_millis(300);
const TEN_YEARS: Duration = Duration::from_secs(3653 * 24 * 60 * 60);

type Checked = Result<(), Violation>;

/// Checks two handles on the same records, as two replicas would have. It takes about two seconds, uses ids that no
/// consumer has, and leaves a few thousand records that expire within ten minutes, and one that lasts.
pub async fn check(first: &impl Store, second: &impl Store) -> Checked {
    let replicas = Replicas([first, second]);
    replicas.ask("an empty batch is answered", 0, &[]).await?;
    replicas.claims().await?;
    replicas.results().await?;
    replicas.expiry().await?;
    replicas.mixed_batch().await?;
    replicas.races().await
}

struct Replicas<'a>([&'a dyn Store; 2]);

fn new_key() -> Key {
    Key(fastrand::u128(..).to_be_bytes())
}

fn new_keys(count: usize) -> Vec<Key> {
    let mut keys: Vec<_> = (0..count).map(|_| new_key()).collect();
    keys.sort_unstable();
    keys
}

fn complete(ttl: Duration, result: Option<&[u8]>) -> Action {
    Action::Complete { ttl, result: result.map(Vec::from) }
}

fn violation(rule: &'static str, mut detail: String) -> Violation {
    detail.truncate(detail.floor_char_boundary(500));
    Violation { guarantee: rule, detail }
}

impl Replicas<'_> {
    async fn ask(&self, rule: &'static str, replica: usize, requests: &[Request]) -> Result<Vec<Answer>, Violation> {
        match self.0[replica % 2].apply(requests).await {
            Ok(answers) if answers.len() == requests.len() => Ok(answers),
            Ok(answers) => Err(violation(rule, format!("{} answers to {} requests", answers.len(), requests.len()))),
            Err(error) => Err(violation(rule, format!("the store failed: {error}"))),
        }
    }

    /// Each step is a holder, whose number picks its replica and token, what it asks, and the right answer.
    async fn expect<const N: usize>(
        &self,
        rule: &'static str,
        key: Key,
        steps: [(usize, Action, Answer); N],
    ) -> Checked {
        for (step, (holder, action, right)) in (1..).zip(steps) {
            // Tokens that a store would confuse if it kept them as floats, or had no room for the top bit.
            let request = Request { key, token: u64::MAX - holder as u64, action };
            let answers = self.ask(rule, holder, &[request]).await?;
            if answers[0] != right {
                return Err(violation(rule, format!("step {step} was answered {:?}, not {right:?}", answers[0])));
            }
        }
        Ok(())
    }

    async fn claims(&self) -> Checked {
        let (done, release) = (|| complete(LONG, None), || Action::Release);
        let steps = [(0, HOLD, Granted), (1, HOLD, Busy), (2, HOLD, Busy), (0, HOLD, Granted)];
        self.expect("a claim excludes all but its own token", new_key(), steps).await?;
        let steps =
            [(0, HOLD, Granted), (1, release(), Busy), (1, done(), Busy), (0, release(), Granted), (1, HOLD, Granted)];
        self.expect("only its holder ends a claim", new_key(), steps).await?;
        let steps = [
            (0, HOLD, Granted),
            (0, done(), Granted),
            (0, release(), Done(None)),
            (0, HOLD, Done(None)),
            (1, HOLD, Done(None)),
        ];
        self.expect("what is done stays done", new_key(), steps).await?;
        let steps = [(0, release(), Granted), (1, complete(TEN_YEARS, None), Granted), (0, HOLD, Done(None))];
        self.expect("a record that is absent can be ended", new_key(), steps).await
    }

    async fn results(&self) -> Checked {
        let largest: Vec<u8> = (0..=255).cycle().take(MAX_RESULT_BYTES).collect();
        for result in [&b""[..], b"\0\xff'\"\r\n", &largest] {
            let kept = || Done(Some(result.to_vec()));
            let steps = [
                (0, complete(LONG, Some(result)), Granted),
                (1, complete(LONG, Some(b"other")), kept()),
                (1, HOLD, kept()),
            ];
            self.expect("the first result comes back unchanged", new_key(), steps).await?;
        }
        Ok(())
    }

    async fn expiry(&self) -> Checked {
        let [lapsed, unclaimed, renewed, forgotten, completed] = [(); 5].map(|()| new_key());
        for key in [lapsed, unclaimed, renewed, completed] {
            self.expect("a claim is granted", key, [(0, Action::Hold(SHORT), Granted)]).await?;
        }
        self.expect("a lease can be renewed", renewed, [(0, HOLD, Granted)]).await?;
        self.expect("a claim can be completed", completed, [(0, complete(LONG, None), Granted)]).await?;
        self.expect("a claim can be completed", forgotten, [(0, complete(SHORT, Some(b"old")), Granted)]).await?;
        sleep(SHORT * 2).await;
        let steps = [
            (1, HOLD, Granted),
            (0, Action::Release, Busy),
            (0, complete(LONG, None), Busy),
            (0, HOLD, Busy),
            (2, HOLD, Busy),
        ];
        self.expect("a lease ends, and its holder cannot touch its successor", lapsed, steps).await?;
        let steps = [(0, complete(LONG, None), Granted), (1, HOLD, Done(None))];
        self.expect("a late completion counts if there is no successor", unclaimed, steps).await?;
        let steps = [(1, HOLD, Granted), (1, complete(LONG, None), Granted), (0, HOLD, Done(None))];
        self.expect("a success and its result are forgotten after the TTL", forgotten, steps).await?;
        let rule = "a sweep removes only what has expired";
        while self.0[1].sweep().await.map_err(|error| violation(rule, error.to_string()))? {}
        for (key, answer) in [(renewed, Busy), (lapsed, Busy), (completed, Done(None)), (forgotten, Done(None))] {
            self.expect(rule, key, [(2, HOLD, answer)]).await?;
        }
        Ok(())
    }

    async fn mixed_batch(&self) -> Checked {
        let (rule, keys) = ("a full batch is answered in order", new_keys(MAX_BATCH));
        let action =
            |place: usize| [HOLD, complete(LONG, Some(&place.to_be_bytes())), Action::Release][place % 3].clone();
        let answer = |place: usize| [Busy, Done(Some(place.to_be_bytes().into())), Granted][place % 3].clone();
        let batch = |token, action: &dyn Fn(usize) -> Action| {
            Vec::from_iter(keys.iter().enumerate().map(|(place, &key)| Request { key, token, action: action(place) }))
        };
        let (first, second) = (batch(1, &action), batch(2, &|_| HOLD));
        let all_granted = self.ask(rule, 0, &first).await?.iter().all(|answer| *answer == Granted);
        if all_granted && self.ask(rule, 1, &second).await?.into_iter().eq((0..MAX_BATCH).map(answer)) {
            return Ok(());
        }
        Err(violation(rule, "an answer is wrong, or belongs to another request".to_owned()))
    }

    async fn races(&self) -> Checked {
        let rule = "one of several claims at once is granted";
        for round in 0..10 {
            let keys = new_keys(100);
            let batch = |token, action: Action| {
                Vec::from_iter(keys.iter().map(|&key| Request { key, token, action: action.clone() }))
            };
            if round % 2 == 1 {
                self.ask(rule, 0, &batch(99, Action::Hold(Duration::from_millis(1)))).await?;
                sleep(Duration::from_millis(20)).await;
            }
            let batches = Vec::from_iter((0..8).map(|token| batch(token, HOLD)));
            let answers =
                try_join_all(batches.iter().enumerate().map(|(replica, batch)| self.ask(rule, replica, batch))).await?;
            let granted = |place: usize| answers.iter().filter(|answers| answers[place] == Granted).count();
            if let Some(count) = (0..keys.len()).map(granted).find(|&count| count != 1) {
                return Err(violation(rule, format!("{count} of 8 were granted")));
            }
        }
        Ok(())
    }
}
