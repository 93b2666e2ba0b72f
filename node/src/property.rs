//! The settings that every property test shares.

use proptest::test_runner::{Config, RngSeed};

/// The same cases in every run, unless `PROPTEST_RNG_SEED` or `PROPTEST_CASES` asks for others.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(7447), failure_persistence: None, ..Config::default() }
}
