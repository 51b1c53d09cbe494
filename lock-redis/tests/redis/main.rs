//! The conformance suite on each topology, and what only Redis can get wrong.

mod cluster;
mod deployment;
mod failover;
mod forgetting;
mod formats;
mod setup;
mod size;
mod stored;

use conformance_tests::Suite;
use deployment::Deployment;

const REDIS: &str = "FAIRLOCK_REDIS";
const VALKEY: &str = "FAIRLOCK_VALKEY";
const CLUSTER: &str = "FAIRLOCK_REDIS_CLUSTER";
const SENTINEL: &str = "FAIRLOCK_REDIS_SENTINEL";

/// Adds cases that take the case and the deployment's stem.
macro_rules! own {
    ($suite:expr, $stem:expr, $($module:ident::$case:ident),+ $(,)?) => {
        $suite$(.with_alone(
            concat!(stringify!($module), "::", stringify!($case)),
            move |case| $module::$case(case, $stem),
        ))+
    };
}

/// A suite for cases that break or reconfigure the server.
fn disturbing(name: &str, stem: &'static str) -> Suite {
    Suite::optional(&format!("{name}_server"), Deployment::disposable(stem)).cleared()
}

fn standalone(name: &str, stem: &'static str) -> Suite {
    let suite = own!(
        disturbing(name, stem),
        stem,
        forgetting::twenty_restarts_break_no_promise,
        forgetting::a_restart_withholds_grants_and_says_why,
        forgetting::a_snapshot_revives_no_released_lock,
        forgetting::a_flush_is_noticed,
        forgetting::first_use_causes_no_wait,
        forgetting::a_lost_script_cache_goes_unseen,
        forgetting::memory_pressure_costs_no_lock,
        forgetting::a_demoted_primary_is_an_error_until_it_returns,
        setup::an_evicting_server_is_refused,
        setup::a_restricted_user_can_lock,
        setup::mistakes_are_named,
        setup::stored_settings_must_match,
        setup::an_application_client_is_enough,
        size::abandoned_keys_are_tidied,
        size::a_long_queue_costs_no_more_for_each_operation,
    );
    #[cfg(feature = "tls")]
    let suite = own!(suite, stem, setup::tls_is_verified);
    match std::env::var_os("FAIRLOCK_SOAK") {
        Some(_) => own!(suite, stem, size::a_hundred_thousand_keys_stay_held),
        None => suite,
    }
}

fn main() {
    conformance_tests::count_allocations!();
    let whole = |name, stem| Suite::optional(name, Deployment::new(stem));
    conformance_tests::run([
        formats::add_to(whole("redis", REDIS), REDIS),
        formats::add_to(whole("valkey", VALKEY), VALKEY),
        formats::add_to(whole("cluster", CLUSTER), CLUSTER),
        whole("sentinel", SENTINEL),
        standalone("redis", REDIS),
        standalone("valkey", VALKEY),
        own!(
            disturbing("cluster", CLUSTER),
            CLUSTER,
            cluster::keys_spread_over_the_primaries,
            cluster::a_slot_migrates_under_a_holder,
            cluster::a_write_needs_the_configured_replica,
            cluster::a_silent_primary_holds_up_only_its_keys,
            failover::failovers_break_no_promise,
        ),
        own!(
            disturbing("sentinel", SENTINEL),
            SENTINEL,
            failover::failovers_break_no_promise,
            failover::a_cut_off_primary_confirms_nothing,
            failover::a_sentinel_cannot_lower_the_quorum,
            failover::a_lone_sentinel_is_not_believed,
            failover::only_a_configured_replica_is_waited_for,
        ),
    ]);
}
