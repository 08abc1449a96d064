//! The simulation against cases that have a closed form. `--nocapture` shows the figures.

use super::queue::{Limit, Policy, Run, simulate};
use crate::plan::scenario::{Prices, Replica, Scaling, Scenario, Sla, Stack};
use crate::plan::traffic::{Rates, Request, Traffic, WEEK_MINUTES};

const PLAIN: Stack = Stack {
    rewarm: false,
    engine_start_seconds: 30.0,
    own_rate: 1e9,
    shared_rate: 2e9,
    disk_rate: None,
    hit_rate: 0.0,
    restore_rate: 0.0,
    store_bytes: 0.0,
};

/// Steady traffic, whose prefill takes a fixed time, and whose output a mean time.
fn scenario(per_second: f64, prefill_seconds: f64, output_seconds: f64, slots: usize) -> Scenario {
    let rates =
        Rates { first_minute: 0, per_second: vec![per_second; WEEK_MINUTES], notes: vec![] };
    Scenario {
        title: String::new(),
        sla: Sla {
            first_token_seconds: 1.5,
            percentile: 0.99,
            output_tokens_per_second: 0.0,
            concurrency: 0,
        },
        traffic: Traffic::from_rates(rates, (1.0, 1.0), None).unwrap(),
        sweep: Vec::new(),
        replica: Replica {
            gpus: 1.0,
            watts_per_gpu: 0.0,
            weights_bytes: 100e9,
            slots,
            prefill_token_seconds: prefill_seconds,
            output_token_seconds: output_seconds,
            kv_bytes_per_token: 0.0,
            gpu_hit_rate: 0.0,
            warm_up_seconds: 0.0,
            provision_seconds: 60.0,
        },
        stacks: [PLAIN; 2],
        scaling: Scaling {
            business_hours: "Mon 01:00-02:00".parse().unwrap(),
            prewarm_seconds: None,
            scheduled_replicas: 0,
            cool_down_seconds: 300.0,
            base_replicas: None,
            max_replicas: 100,
            spot_lifetime_seconds: 3600.0,
        },
        prices: Prices::default(),
    }
}

fn week(scenario: &Scenario, policy: &Policy) -> Run {
    simulate(scenario, &PLAIN, policy, 0..168, 0, scenario.traffic.requests(0..168, 1.0))
}

fn fixed(count: usize) -> Policy {
    Policy { base: count, most: count, ..Policy::default() }
}

fn lone_requests(scenario: &Scenario, policy: &Policy, times: &[f64]) -> Run {
    let at = |&arrival_seconds| Request {
        arrival_seconds,
        prompt_tokens: 1.0,
        output_tokens: 1.0,
        novelty: 0.5,
    };
    simulate(scenario, &PLAIN, policy, 0..3, 0, times.iter().map(at))
}

#[track_caller]
fn assert_near(name: &str, simulated: f64, exact: f64, tolerance: f64) {
    println!("{name}: simulated {simulated:.4}, exact {exact:.4}");
    assert!((simulated / exact - 1.0).abs() <= tolerance, "{name}: {simulated}, not {exact}");
}

#[test]
fn waits_for_a_slot_follow_erlang_c() {
    // M/M/8, as two replicas of four slots: three requests a second that each hold one for 2 s.
    let (servers, rate, service) = (8, 3.0, 2.0);
    let (offered, drain) = (rate * service, f64::from(servers) / service - rate);
    let term = |count: i32| (1..=count).map(|k| offered / f64::from(k)).product::<f64>();
    let queued = term(servers) / (1.0 - offered / f64::from(servers));
    let waits = queued / (queued + (0..servers).map(term).sum::<f64>());
    let run = week(&scenario(rate, 0.0, service, 4), &fixed(2));
    let late = run.late() as f64 / run.requests as f64;
    assert_near("M/M/8, share over 1.5 s", late, waits * (-drain * 1.5).exp(), 0.05);
    let exact = (waits / 0.01).ln() / drain;
    assert_near("M/M/8, p99", run.first_token_seconds(0.99).unwrap(), exact, 0.05);
}

#[test]
fn waits_for_prefill_follow_the_m_d_1_queue() {
    // A first token within 1.5 s is a wait within 0.5 s, less than one service.
    let run = week(&scenario(0.6, 1.0, 0.0, 1000), &fixed(1));
    let late = run.late() as f64 / run.requests as f64;
    assert_near("M/D/1, share over 1.5 s", late, 1.0 - 0.4 * f64::exp(0.6 * 0.5), 0.02);
}

#[test]
fn a_wake_is_paid_for_once_within_a_cool_down() {
    let scenario = scenario(0.0, 1.0, 1.0, 4);
    let policy = Policy { target: Some(0.8), most: 4, ..Policy::default() };
    let run = lone_requests(&scenario, &policy, &[1002.0, 1400.0, 5000.0]);
    assert_eq!((run.usage.starts, run.late(), run.limit()), (2.0, 2, Some(Limit::Wake)));
    assert_near("wake", run.first_token_seconds(1.0).unwrap(), 60.0 + 100.0 + 30.0 + 1.0, 0.008);
    // Each replica stays for the cool-down after it was last needed: by the minute's load, or a wait.
    let exact = (1400.0 + 60.0 + 300.0 - 1002.0) + (190.0 + 300.0);
    assert_near("replica seconds", run.usage.elastic_seconds, exact, 0.015);
}

#[test]
fn replicas_that_start_together_share_the_storage() {
    let scenario = scenario(0.0, 1.0, 1.0, 4);
    let late = |count, prewarm_seconds| {
        let policy = Policy { scheduled: count, most: count, prewarm_seconds, ..Policy::default() };
        let run = lone_requests(&scenario, &policy, &[3600.0]);
        (run.first_token_seconds(1.0).unwrap(), run.limit())
    };
    assert_eq!(late(2, 0.0), (191.0, Some(Limit::Wake)));
    assert_near("eight at once", late(8, 0.0).0, 60.0 + 8.0 * 50.0 + 30.0 + 1.0, 0.008);
    assert_eq!(late(8, 200.0).1, Some(Limit::Storage));
    assert_eq!(late(8, 500.0), (1.0, None));
}

#[test]
fn requests_outside_business_hours_get_nothing() {
    let policy = Policy { scheduled: 1, most: 1, prewarm_seconds: 200.0, ..Policy::default() };
    let run = lone_requests(&scenario(0.0, 1.0, 1.0, 4), &policy, &[10.0, 4000.0, 9000.0]);
    assert_eq!((run.late(), run.limit()), (2, Some(Limit::Closed)));
    assert_eq!((run.first_token_seconds(0.99), run.usage.elastic_seconds), (None, 3800.0));
}

#[test]
fn spot_instances_are_replaced_at_their_rate() {
    let mut scenario = scenario(0.0, 1.0, 1.0, 4);
    scenario.scaling.business_hours = "Mon-Sun".parse().unwrap();
    let policy = Policy { base: 1, scheduled: 11, most: 11, spot: true, ..Policy::default() };
    let usage = week(&scenario, &policy).usage;
    assert_near("replacements", usage.starts, 10.0 * 168.0, 0.08);
    assert_eq!((usage.base_seconds, usage.network_bytes), (168.0 * 3600.0, usage.starts * 100e9));
}
