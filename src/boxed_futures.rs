//! Boxes futures, so that ordinary requests do not pay for cold paths, and idle connections not for requests.
//!
//! An `async` function has room for all that it may await: in its state, in its stack frame and in its code.
//! An ordinary request is limited by the processor's caches, so it pays for all three.

use futures_util::future::BoxFuture;

/// Makes a future on the heap, and keeps its code apart from the caller's.
#[cold]
#[inline(never)]
pub fn cold_boxed<'a, F: Future + Send + 'a>(make: impl FnOnce() -> F) -> BoxFuture<'a, F::Output> {
    Box::pin(make())
}

/// Puts a future on the heap, so that its caller keeps no room for it once it has ended. It is made in place,
/// since copying a large one is a visible part of a request's cost.
#[inline(never)]
pub fn boxed<'a, F: Future + Send + 'a>(make: impl FnOnce() -> F) -> BoxFuture<'a, F::Output> {
    Box::<F>::into_pin(Box::write(Box::new_uninit(), make()))
}
