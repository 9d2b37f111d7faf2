//! An adaptive limit on how many prefetch requests may be in flight.
//!
//! The limit changes as TCP's congestion window does. It starts low and each answer raises it by
//! one, so a server does not get all connections at once. A sign that the store is overloaded
//! halves it, and from then on it grows by one for each round of answers.

use std::fs;
use std::sync::Mutex;

use rustix::process::{Resource, getrlimit};
use tokio::sync::Semaphore;

use super::task::lock;

/// At 20 ms each, these are over 12,000 requests a second.
const MAX_REQUESTS: usize = 256;
const FIRST_REQUESTS: usize = 32;
const MIN_REQUESTS: usize = 2;

pub(super) struct RequestLimit {
    /// Requests get their permits in the order in which they asked.
    free: Semaphore,
    state: Mutex<State>,
    /// A quarter of the descriptors that were free at the start. The rest is left to the program,
    /// to idle connections, and to forked children, which inherit all of these.
    max_connections: usize,
}

struct State {
    limit: usize,
    /// Permits that are in use, and will not be given out again because the limit has fallen.
    num_surplus: usize,
    num_cuts: u64,
    /// The answers since the limit last changed.
    num_answers: usize,
}

/// The right to have one request in flight, retries included.
pub(super) struct Permit<'a> {
    limiter: &'a RequestLimit,
    /// How often the limit had been cut when this permit was taken. It ensures that requests that
    /// were in flight together cut the limit only once.
    num_cuts_before: u64,
}

impl RequestLimit {
    pub(super) fn new() -> Self {
        let num_allowed = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |it| it as usize);
        let num_open = fs::read_dir("/dev/fd").map_or(0, Iterator::count);
        let max_connections = num_allowed.saturating_sub(num_open) / 4;
        let limit = max_connections.clamp(MIN_REQUESTS, FIRST_REQUESTS);
        let state = Mutex::new(State { limit, num_surplus: 0, num_cuts: 0, num_answers: 0 });
        Self { free: Semaphore::new(limit), state, max_connections }
    }

    pub(super) async fn take(&self) -> Permit<'_> {
        self.free.acquire().await.expect("the semaphore is never closed").forget();
        Permit { limiter: self, num_cuts_before: lock(&self.state).num_cuts }
    }

    fn set_limit(&self, state: &mut State, limit: usize) {
        let limit = limit.clamp(MIN_REQUESTS, MAX_REQUESTS);
        let num_in_use = state.limit + state.num_surplus;
        self.free.add_permits(limit.saturating_sub(num_in_use));
        let num_surplus = num_in_use.saturating_sub(limit);
        state.num_surplus = num_surplus - self.free.forget_permits(num_surplus);
        (state.limit, state.num_answers) = (limit, 0);
    }
}

impl Permit<'_> {
    /// Counts a successful request, which may raise the limit. The connections are divided among
    /// `num_servers`, because each server's client keeps as many idle connections as it has had
    /// concurrent requests.
    pub(super) fn note_answer(&self, num_servers: usize) {
        let state = &mut *lock(&self.limiter.state);
        state.num_answers += 1;
        if state.num_cuts == 0 || state.num_answers >= state.limit {
            let most = self.limiter.max_connections / num_servers.max(1);
            self.limiter.set_limit(state, most.min(state.limit + 1));
        }
    }

    /// Halves the limit, because the store has throttled or dropped the request.
    pub(super) fn note_overload(&self) {
        let state = &mut *lock(&self.limiter.state);
        if state.num_cuts == self.num_cuts_before {
            state.num_cuts += 1;
            self.limiter.set_limit(state, state.limit / 2);
        }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let state = &mut *lock(&self.limiter.state);
        match state.num_surplus {
            0 => self.limiter.free.add_permits(1),
            _ => state.num_surplus -= 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn take_all(limiter: &RequestLimit) -> Vec<Permit<'_>> {
        std::iter::from_fn(|| limiter.take().now_or_never()).collect()
    }

    /// The number of requests in a round, after which each gets `outcome`.
    fn round(limiter: &RequestLimit, outcome: impl Fn(&Permit)) -> usize {
        take_all(limiter).iter().map(outcome).count()
    }

    #[test]
    fn the_limit_doubles_until_a_refusal_halves_it_and_then_grows_slowly() {
        let limiter = RequestLimit { max_connections: 1000, ..RequestLimit::new() };
        assert_eq!(
            [(); 5].map(|()| round(&limiter, |it| it.note_answer(1))),
            [32, 64, 128, 256, 256]
        );
        assert_eq!([(); 2].map(|()| round(&limiter, |it| it.note_overload())), [256, 128]);
        assert_eq!([(); 3].map(|()| round(&limiter, |it| it.note_answer(1))), [64, 65, 66]);
    }

    #[test]
    fn servers_share_the_connections() {
        let limiter = RequestLimit { max_connections: 100, ..RequestLimit::new() };
        assert_eq!([(); 4].map(|()| round(&limiter, |it| it.note_answer(1))), [32, 64, 100, 100]);
        assert_eq!([(); 2].map(|()| round(&limiter, |it| it.note_answer(4))), [100, 25]);
    }
}
