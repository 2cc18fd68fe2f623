//! Tests of the scheduler alone, and of both parts before a simulated backend.

mod backend;
mod loads;
mod parts;
mod quiet_site;
mod world;
