//! Undoes, in a request's `If-Match`, the weakening of an `ETag` by `compress`.
//!
//! Weir turns the upstream's `"v1"` into `W/"v1"`, and a weak tag never satisfies `If-Match`. So the
//! upstream must get its own tag back. But some APIs, such as FHIR and OData, issue weak tags and
//! expect those in `If-Match`, and the request does not show which kind it has. Weir therefore notes
//! which kind each URL and each host has sent. Where it does not know, it sends both forms as a list.

use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::quality::RandomState;
use http::header::IF_MATCH;

use crate::request::{Head, list_items};
use crate::wire::HeaderBuf;

/// The size of the table, which takes 256 KiB. A new entry replaces the one in its slot.
const SLOTS: usize = 1 << 16;

/// The low bits of an entry are the kinds of tag that were seen. The others are part of its hash.
const STRONG: u32 = 0b01;
const WEAK: u32 = 0b10;
const KINDS: u32 = STRONG | WEAK;

/// The kinds of `ETag` that upstreams have sent on routes with `compress`.
#[derive(Default)]
pub struct EtagKinds {
    slots: OnceLock<Box<[AtomicU32]>>,
    hasher: RandomState,
}

impl EtagKinds {
    /// Notes the tag among the fields of a response, as the upstream sent it.
    pub fn note(&self, request: &Head<'_>, response: &HeaderBuf) {
        let Some(tag) = response.values("etag").next() else {
            return;
        };
        let kind = if tag.starts_with(b"W/") { WEAK } else { STRONG };
        let host = request.host();
        self.store(host, request.path(), kind);
        self.store(host, b"", kind | self.load(host, b"").unwrap_or(0));
    }

    /// Mends `If-Match` among the `fields` that go to the upstream. `compresses` is about the
    /// request's own route; the client may have got its tag by another.
    pub fn restore_if_match(&self, request: &Head<'_>, compresses: bool, fields: &mut HeaderBuf) {
        if !compresses && self.slots.get().is_none() {
            return;
        }
        if !list_items(request.headers, IF_MATCH).any(|tag| tag.starts_with(b"W/")) {
            return;
        }
        let of_url = self.load(request.host(), request.path());
        if !compresses && of_url.is_none() {
            return;
        }
        let kinds = of_url.or_else(|| self.load(request.host(), b""));
        if kinds == Some(WEAK) {
            return;
        }
        let sent = fields
            .values("if-match")
            .collect::<Vec<_>>()
            .join(&b", "[..]);
        let strong = without_weakness(&sent);
        if strong == sent {
            return;
        }
        fields.remove(&["if-match"]);
        if kinds == Some(STRONG) {
            fields.add("If-Match", strong);
        } else {
            fields.add_chunks("If-Match", &[&strong, b", ", &sent]);
        }
    }

    /// The index of an entry's slot, and its bits apart from the kinds. A host's own entry has an
    /// empty path.
    fn locate(&self, host: &[u8], path: &[u8]) -> (usize, u32) {
        let hash = self.hasher.hash_one((host, path));
        (hash as usize % SLOTS, (hash >> 32) as u32 & !KINDS)
    }

    fn load(&self, host: &[u8], path: &[u8]) -> Option<u32> {
        let (index, check) = self.locate(host, path);
        let entry = self.slots.get()?[index].load(Relaxed);
        (entry != 0 && entry & !KINDS == check).then_some(entry & KINDS)
    }

    fn store(&self, host: &[u8], path: &[u8], kinds: u32) {
        let (index, check) = self.locate(host, path);
        let empty = || (0..SLOTS).map(|_| AtomicU32::new(0)).collect();
        let slot = &self.slots.get_or_init(empty)[index];
        // A write would take the cache line from the other threads.
        if slot.load(Relaxed) != check | kinds {
            slot.store(check | kinds, Relaxed);
        }
    }
}

/// A list of tags without the `W/` before each. A tag's own text may hold `W/` and commas.
fn without_weakness(list: &[u8]) -> Vec<u8> {
    let parts = list.split(|&byte| byte == b'"').enumerate();
    let parts = parts.map(|(index, part)| {
        let is_between_tags = index % 2 == 0;
        part.strip_suffix(b"W/")
            .filter(|_| is_between_tags)
            .unwrap_or(part)
    });
    parts.collect::<Vec<_>>().join(&b'"')
}
