//! Kernels against a real service. Each case runs on CPU lanes, on CPU lanes that form warps, and on a
//! GPU where there is one. `FOREBAY_REQUIRE_GPU=1` makes a missing GPU a failure.

mod calls;
mod commands;
mod faults;
#[allow(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../e2e/harness.rs"]
mod harness;
mod rig;

use forebay_gpu_client::{Client, Error, Lanes, Options, compile_cubin};
use libtest_mimic::{Arguments, Trial};
use rig::Build;

macro_rules! cases {
    ($($module:ident::$case:ident,)*) => {
        [$((stringify!($case), $module::$case as fn(Build)),)*]
    };
}

fn main() {
    if let Ok(control) = std::env::var(faults::ECHO_VARIABLE) {
        return faults::echo(&control);
    }
    let cases = cases![
        calls::any_number_of_threads_share_tiny_rings,
        calls::divergent_callers_move_exactly_their_bytes,
        calls::any_length_and_alignment_moves_exactly_its_bytes,
        calls::trimmed_and_zeroed_blocks_read_as_zeros,
        calls::a_bad_call_fails_and_touches_nothing,
        commands::commands_complete_out_of_order_around_a_failing_one,
        commands::submit_is_busy_while_no_slot_is_free,
        commands::a_batch_gives_each_command_its_own_status,
        commands::the_example_sums_its_rows,
        faults::a_throttled_tenant_never_times_out,
        faults::every_waiter_fails_by_its_deadline_when_the_service_is_killed,
        faults::abort_and_revocation_end_every_call,
    ];
    let no_gpu = why_no_gpu();
    let mut trials = Vec::new();
    for (prefix, build) in [("cpu", Build::Cpu), ("cpu_warps", Build::CpuWarps), ("gpu", Build::Gpu)] {
        let stopped = cases![faults::io_goes_on_while_the_launching_process_is_stopped,];
        for (name, case) in cases.into_iter().chain(stopped.into_iter().filter(|_| build == Build::Gpu)) {
            let trial = Trial::test(format!("{prefix}::{name}"), move || {
                case(build);
                Ok(())
            });
            trials.push(trial.with_ignored_flag(build == Build::Gpu && no_gpu.is_some()));
        }
    }
    let no_nvrtc = compile_cubin("", 90).err();
    let nvrtc = Trial::test("nvrtc::every_kernel_compiles", || {
        for source in [forebay_kernels::BUILTIN_SOURCE, rig::SOURCE, commands::EXAMPLE] {
            compile_cubin(source, 90)?;
        }
        Ok(())
    });
    trials.push(nvrtc.with_ignored_flag(no_nvrtc.is_some()));

    let mut arguments = Arguments::from_args();
    if !arguments.list {
        no_gpu.inspect(|reason| eprintln!("skipped: the gpu:: tests, since {reason}"));
        no_nvrtc.inspect(|reason| {
            eprintln!("skipped: the nvrtc:: test, since {}", reason.to_string().replace('\n', " "))
        });
    }
    // Freeing GPU memory in one test would wait for the spinning kernel of another.
    arguments.test_threads.get_or_insert(1);
    libtest_mimic::run(&arguments, trials).exit();
}

fn why_no_gpu() -> Option<String> {
    let service = harness::Service::with("[tenants.t]");
    match Client::attach(service.socket().to_str().unwrap(), "t", Options::default().lanes(Lanes::Gpu(0))) {
        Err(Error::NoGpu(reason)) if std::env::var_os("FOREBAY_REQUIRE_GPU").is_none() => Some(reason),
        _ => None,
    }
}
