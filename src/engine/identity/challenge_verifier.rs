//! Checks solutions of the challenge, within a budget of CPU time.
//!
//! Checking one answer costs as much as dozens of refusals, so three things bound the work. Each challenge
//! is checked once, and its result is remembered. An address may send only a few wrong solutions. All
//! checks together have a fixed rate. A client whose solution is not checked passes by waiting instead.

use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::fast::RandomState;
use parking_lot::Mutex;

use crate::fair_cap::ClientId;
use crate::limit::Time;
use crate::policy::{Challenge, Solution};

/// The size of each table. Entries that share a slot replace each other, or share a ration.
const SLOTS: usize = 1 << 15;
/// The budget allows one answer to be checked in this time, and can be saved up for `BUDGET_SPAN`.
const TIME_PER_ANSWER: Duration = Duration::from_micros(500);
const BUDGET_SPAN: Duration = Duration::from_secs(1);
/// How many answers are checked once half of the budget is used. They are chosen at random and a challenge
/// has one chance, so leaving puzzles unsolved loses more than it saves.
const SAMPLED_ANSWERS: usize = 4;
/// An address regains one wrong solution in this time, and can send five at once.
const TIME_PER_WRONG: Duration = Duration::from_secs(12);
const WRONG_SPAN: Duration = Duration::from_secs(48);

/// What has become of a solution.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SolutionResult {
    Right,
    Wrong,
    /// The address's ration or the instance's budget is used up.
    Unchecked,
}

/// The state behind the three bounds. It takes 1 MiB, from the first solution on.
#[derive(Default)]
pub struct SolutionChecker {
    hasher: RandomState,
    tables: Mutex<Option<Tables>>,
}

struct Tables {
    checked: Vec<Option<Checked>>,
    /// For each slot of addresses, the time at which its ration is whole again.
    ration_whole_at: Vec<Time>,
    budget_whole_at: Time,
}

/// A challenge that has been checked.
#[derive(Clone, Copy)]
struct Checked {
    id: u64,
    /// A digest of the answers, if they were right.
    right_answers: Option<u64>,
}

impl SolutionChecker {
    pub fn check(&self, solution: &Solution<'_>, client: ClientId, now: Time) -> SolutionResult {
        let id = solution.challenge.id;
        let answers = self.hasher.hash_one(solution.answers);
        let [id_slot, client_slot] =
            [id, client].map(|key| self.hasher.hash_one(key) as usize % SLOTS);

        let mut guard = self.tables.lock();
        let tables = guard.get_or_insert_with(Tables::new);
        match tables.checked[id_slot].filter(|checked| checked.id == id) {
            Some(checked) if checked.right_answers == Some(answers) => {
                return SolutionResult::Right;
            }
            Some(_) => return SolutionResult::Wrong,
            None => {}
        }
        let budget_used = tables.budget_whole_at.since(now);
        if budget_used >= BUDGET_SPAN || tables.ration_whole_at[client_slot].since(now) > WRONG_SPAN
        {
            return SolutionResult::Unchecked;
        }
        drop(guard);

        let mut puzzles: [usize; Challenge::PUZZLES] = std::array::from_fn(|puzzle| puzzle);
        fastrand::shuffle(&mut puzzles);
        let sample = match budget_used < BUDGET_SPAN / 2 {
            true => &puzzles[..],
            false => &puzzles[..SAMPLED_ANSWERS],
        };
        let first_wrong = sample.iter().position(|&puzzle| !solution.is_right(puzzle));
        let spent = first_wrong.map_or(sample.len(), |position| position + 1);

        let mut guard = self.tables.lock();
        let tables = guard.get_or_insert_with(Tables::new);
        tables.budget_whole_at = tables.budget_whole_at.max(now) + TIME_PER_ANSWER * spent as u32;
        tables.checked[id_slot] = Some(Checked {
            id,
            right_answers: first_wrong.is_none().then_some(answers),
        });
        if first_wrong.is_none() {
            return SolutionResult::Right;
        }
        let whole_at = &mut tables.ration_whole_at[client_slot];
        *whole_at = (*whole_at).max(now) + TIME_PER_WRONG;
        SolutionResult::Wrong
    }
}

impl Tables {
    fn new() -> Tables {
        Tables {
            checked: vec![None; SLOTS],
            ration_whole_at: vec![Time::EPOCH; SLOTS],
            budget_whole_at: Time::EPOCH,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::SolutionResult::{Right, Unchecked, Wrong};
    use super::*;
    use crate::policy::Secret;

    const NOW: Time = Time::from_micros(1_800_000_000_000_000);

    /// Sends the challenge `id` with its right answers, or with zeros.
    fn send(
        checker: &SolutionChecker,
        id: u64,
        solve: bool,
        client: u64,
        at: Time,
    ) -> SolutionResult {
        let secret = Secret::new("test");
        let header = Challenge::new(id, 0, NOW).encode(&secret) + &".0".repeat(Challenge::PUZZLES);
        let mut solution =
            Solution::parse(header.as_bytes(), &secret, NOW).expect("it is well formed");
        for puzzle in 0..Challenge::PUZZLES {
            while solve && !solution.is_right(puzzle) {
                solution.answers[puzzle] += 1;
            }
        }
        checker.check(&solution, client, at)
    }

    #[test]
    fn an_address_has_five_wrong_solutions_and_then_one_every_twelve_seconds() {
        let checker = SolutionChecker::default();
        let results: Vec<_> = (0..6).map(|id| send(&checker, id, false, 1, NOW)).collect();
        assert_eq!(results, [Wrong, Wrong, Wrong, Wrong, Wrong, Unchecked]);
        let later = NOW + TIME_PER_WRONG;
        assert_eq!(send(&checker, 6, false, 1, later), Wrong);
        assert_eq!(send(&checker, 7, false, 1, later), Unchecked);
    }

    #[test]
    fn a_flood_from_many_addresses_stays_within_the_budget_and_a_repeat_needs_none() {
        let checker = SolutionChecker::default();
        assert_eq!(send(&checker, 0, true, 0, NOW), Right);
        checker
            .tables
            .lock()
            .as_mut()
            .expect("it is in use")
            .budget_whole_at = NOW + (BUDGET_SPAN - TIME_PER_ANSWER * 3);
        let is_checked = |id: &u64| send(&checker, *id, false, *id, NOW) != Unchecked;
        assert!((1..=3).contains(&(1..1_000).filter(is_checked).count()));
        assert_eq!(send(&checker, 0, true, 0, NOW), Right);
        assert_eq!(send(&checker, 0, false, 0, NOW), Wrong);
        assert_eq!(send(&checker, 1_000, true, 0, NOW + BUDGET_SPAN / 4), Right);
    }
}
