//! A hierarchical weighted fair queue, in which service is the time for which a slot is held.
//!
//! Every node has a virtual time, which grows by its service divided by its weight. Among
//! siblings the lowest rank goes first, and within a rank the lowest virtual time. A node exists
//! only while a request below it waits, or holds a slot that it waited for.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

/// The levels are class, group, follow-up or page, route, and client.
pub(super) const DEPTH: usize = 5;
const ROOT: usize = 0;
/// A client that has given up on this many waiters is served newest first. Its queue is longer than its
/// timeout, so its oldest requests would reach the backend just before it gave up on them too.
const IMPATIENT_AT: u32 = 3;

/// A request's place at one level of the hierarchy.
#[derive(Clone, Copy, Default)]
pub(super) struct Step {
    pub key: u64,
    pub rank: u8,
    pub weight: u32,
}

#[derive(Default)]
struct Node {
    parent: usize,
    step: Step,
    virtual_time: u64,
    /// The virtual time at which a child that becomes active starts.
    clock: u64,
    /// Breaks ties between siblings in the order of their arrival.
    arrival: u64,
    /// Requests below it that wait or hold a slot.
    users: u32,
    waiting: u64,
    /// The estimated cost of the waiting requests.
    work: u64,
    /// Children with waiters, in the order of service.
    by_turn: BTreeSet<(u8, u64, u64, usize)>,
    /// The same children, with the one that gives way first at the end.
    by_load: BTreeSet<(u8, u64, u64, usize)>,
    /// The sum of those children's weights.
    active_weight: u64,
    /// A client's waiters, and the estimated cost of each.
    waiters: BTreeMap<u64, u64>,
    /// How many waiters the client has given up on.
    abandoned: u32,
}

/// The waiting requests, each known by a number that grows with the time of its arrival.
pub(super) struct FairQueue {
    nodes: Vec<Node>,
    free: Vec<usize>,
    children: HashMap<(usize, u64), usize>,
}

impl FairQueue {
    pub fn new() -> FairQueue {
        FairQueue {
            nodes: vec![Node::default()],
            free: Vec::new(),
            children: HashMap::default(),
        }
    }

    #[cfg(test)]
    pub fn nodes_in_use(&self) -> usize {
        self.children.len()
    }

    /// The number of requests at `path` that wait, or hold a slot that they waited for.
    pub fn requests_at(&self, path: &[Step; DEPTH]) -> u64 {
        let child = |at, step: &Step| self.children.get(&(at, step.key)).copied();
        let leaf = path.iter().try_fold(ROOT, child);
        leaf.map_or(0, |leaf| self.nodes[leaf].users.into())
    }

    /// Estimates the slot time that would be given out before a new request at `path`.
    pub fn work_ahead(&self, path: &[Step; DEPTH], cost: u64) -> f64 {
        let mut nodes = [None; DEPTH + 1];
        nodes[0] = Some(ROOT);
        for (level, step) in path.iter().enumerate() {
            nodes[level + 1] =
                nodes[level].and_then(|at| self.children.get(&(at, step.key)).copied());
        }
        let mut ahead = (nodes[DEPTH].map_or(0, |leaf| self.nodes[leaf].work) + cost) as f64;
        for (level, step) in path.iter().enumerate().rev() {
            let Some(parent) = nodes[level].map(|at| &self.nodes[at]) else {
                continue;
            };
            let own = nodes[level + 1];
            let per_weight = ahead / f64::from(step.weight);
            if level == DEPTH - 1 {
                // There may be thousands of clients, so the others are taken as one.
                let own = own
                    .map(|at| &self.nodes[at])
                    .filter(|node| node.waiting > 0);
                let work = parent.work - own.map_or(0, |node| node.work);
                let weight = parent.active_weight - own.map_or(0, |node| node.step.weight.into());
                ahead += (work as f64).min(per_weight * weight as f64);
                continue;
            }
            for &(rank, _, _, at) in parent.by_turn.iter().filter(|entry| Some(entry.3) != own) {
                let sibling = &self.nodes[at];
                if rank < step.rank {
                    ahead += sibling.work as f64;
                } else if rank == step.rank {
                    ahead += (sibling.work as f64).min(per_weight * f64::from(sibling.step.weight));
                }
            }
        }
        ahead - cost as f64
    }

    /// Adds a waiter, and returns its client's node.
    pub fn push(&mut self, path: &[Step; DEPTH], id: u64, cost: u64) -> usize {
        let leaf = path
            .iter()
            .fold(ROOT, |parent, step| self.child(parent, *step));
        self.nodes[leaf].waiters.insert(id, cost);
        self.update(leaf, |node, parent| {
            if node.waiting == 0 {
                node.virtual_time = node.virtual_time.max(parent.clock);
                node.arrival = id;
            }
            node.users += 1;
            node.waiting += 1;
            node.work += cost;
        });
        leaf
    }

    /// Takes the waiter whose turn it is and charges its estimated cost. Returns its id and that
    /// cost. Its nodes stay until [`FairQueue::settle`].
    pub fn pop(&mut self) -> Option<(u64, u64)> {
        let leaf = self.descend(|node| node.by_turn.first())?;
        let client = &mut self.nodes[leaf];
        let (id, cost) = if client.abandoned >= IMPATIENT_AT {
            client.waiters.pop_last()?
        } else {
            client.waiters.pop_first()?
        };
        self.update(leaf, |node, parent| {
            let weight = u64::from(node.step.weight);
            // The clock also runs by itself, or endless newcomers would starve older clients.
            let share = scaled(cost, parent.active_weight + weight);
            parent.clock = parent
                .clock
                .saturating_add(share)
                .min(node.virtual_time.saturating_add(scaled(cost, weight)))
                .max(parent.clock)
                .max(node.virtual_time);
            node.virtual_time = node.virtual_time.saturating_add(scaled(cost, weight));
            node.waiting -= 1;
            node.work -= cost;
        });
        Some((id, cost))
    }

    /// Replaces the cost that a request was charged with the time for which it held its slot.
    pub fn settle(&mut self, leaf: usize, charged: u64, held: u64) {
        self.update(leaf, |node, _| {
            let weight = u64::from(node.step.weight);
            let time = node.virtual_time.saturating_add(scaled(held, weight));
            node.virtual_time = time.saturating_sub(scaled(charged, weight));
            node.users -= 1;
        });
    }

    /// Notes that a client has given up on one of its waiters.
    pub fn note_abandoned(&mut self, leaf: usize) {
        let client = &mut self.nodes[leaf];
        client.abandoned = client.abandoned.saturating_add(1);
    }

    /// Removes a waiter without serving it.
    pub fn remove(&mut self, leaf: usize, id: u64) {
        let Some(cost) = self.nodes[leaf].waiters.remove(&id) else {
            return;
        };
        self.update(leaf, |node, _| {
            node.users -= 1;
            node.waiting -= 1;
            node.work -= cost;
        });
    }

    /// The newest waiter of the branch that has the last rank and the most waiters for its weight.
    pub fn heaviest(&self) -> Option<u64> {
        let leaf = self.descend(|node| node.by_load.last())?;
        self.nodes[leaf].waiters.keys().next_back().copied()
    }

    fn descend(&self, pick: impl Fn(&Node) -> Option<&(u8, u64, u64, usize)>) -> Option<usize> {
        (0..DEPTH).try_fold(ROOT, |at, _| pick(&self.nodes[at]).map(|entry| entry.3))
    }

    fn child(&mut self, parent: usize, step: Step) -> usize {
        *self.children.entry((parent, step.key)).or_insert_with(|| {
            let at = self.free.pop().unwrap_or_else(|| {
                self.nodes.push(Node::default());
                self.nodes.len() - 1
            });
            self.nodes[at] = Node {
                parent,
                step,
                ..Node::default()
            };
            at
        })
    }

    /// Changes each node from `leaf` up, keeps its parent's indexes right, and frees it if unused.
    fn update(&mut self, leaf: usize, change: impl Fn(&mut Node, &mut Node)) {
        let mut at = leaf;
        while at != ROOT {
            let above = self.nodes[at].parent;
            let Ok([node, parent]) = self.nodes.get_disjoint_mut([at, above]) else {
                return;
            };
            let weight = u64::from(node.step.weight);
            let turn = |node: &Node| (node.step.rank, node.virtual_time, node.arrival, at);
            let load = |node: &Node| {
                (
                    node.step.rank,
                    scaled(node.waiting, weight),
                    node.arrival,
                    at,
                )
            };
            if node.waiting > 0 {
                parent.by_turn.remove(&turn(node));
                parent.by_load.remove(&load(node));
                parent.active_weight -= weight;
            }
            change(node, parent);
            if node.waiting > 0 {
                parent.by_turn.insert(turn(node));
                parent.by_load.insert(load(node));
                parent.active_weight += weight;
            }
            if node.users == 0 {
                self.children.remove(&(above, node.step.key));
                self.free.push(at);
            }
            at = above;
        }
        if self.children.is_empty() {
            self.nodes[ROOT].clock = 0;
        }
    }
}

/// An amount divided by a weight, in fixed point.
fn scaled(amount: u64, weight: u64) -> u64 {
    amount.saturating_mul(256) / weight
}
