//! Kernels against a real service. The cases run on CPU lanes, on CPU lanes that form warps, and on a GPU
//! where there is one; over shared memory, over a stand-in for a NIC, and over RDMA where there is a device.
//!
//! `FOREBAY_REQUIRE_GPU=1` makes a missing GPU a failure. `FOREBAY_TEST_RDMA` is an RDMA device's address;
//! `tests/rdma/run` provides one.

mod attestation;
mod calls;
mod commands;
mod copy_engine;
#[path = "../rdma/fabric.rs"]
mod fabric;
mod failures;
mod faults;
mod hardware;
mod launcher;
mod objects;
mod rails;
mod rdma;
mod rdma_commands;
mod restarts;
mod rig;

use forebay_harness as harness;

use forebay_gpu_client::{DataPath, GpuInfo, GpuTarget, RingMemory, compile_for};
use libtest_mimic::{Arguments, Trial};
use rig::{Build, Route, Threads};

type Cases = &'static [(&'static str, fn(Build))];

macro_rules! cases {
    ($($module:ident::$case:ident,)*) => {
        &[$((stringify!($case), $module::$case),)*]
    };
}

const BASIC: Cases = cases![
    calls::divergent_callers_move_exactly_their_bytes,
    commands::a_batch_gives_each_command_its_own_status,
];
const DATA: Cases = cases![
    calls::any_number_of_threads_share_tiny_rings,
    calls::any_length_and_alignment_moves_exactly_its_bytes,
    calls::buffers_that_overlap_and_change_in_flight_damage_no_block,
    calls::trimmed_and_zeroed_blocks_read_as_zeros,
    calls::a_bad_call_fails_and_touches_nothing,
    calls::buffers_come_and_go_while_a_kernel_runs,
    commands::submit_is_busy_while_no_slot_is_free,
    commands::the_example_sums_its_rows,
    objects::threads_store_and_retrieve_values_of_any_size,
    objects::each_refusal_of_a_key_has_its_status,
    launcher::ready_made_kernels_move_exactly_their_bytes,
    launcher::a_bad_index_moves_nothing_and_leaves_the_next_gather_whole,
    launcher::many_long_parts_move_exactly_their_bytes,
    launcher::a_few_long_parts_arrive_and_a_failure_ends_their_teams,
    launcher::columns_of_close_rows_arrive_without_their_gaps,
    launcher::a_failure_among_many_long_parts_is_reported_and_frees_every_slot,
    failures::a_failed_launch_stops_those_behind_it_until_it_is_reported,
    failures::a_failure_goes_to_the_thread_that_launched,
    failures::a_row_that_is_named_twice_gets_its_last_source,
];
/// These need a service that is a process of its own.
const FAULTS: Cases = cases![
    commands::commands_complete_out_of_order_around_a_failing_one,
    faults::a_throttled_tenant_never_times_out,
    faults::every_waiter_fails_by_its_deadline_when_the_service_is_killed,
    faults::abort_and_revocation_end_every_call,
];
const RESTARTS: Cases = cases![
    restarts::a_kernel_sees_only_a_pause_when_the_service_restarts,
    restarts::what_a_restart_has_taken_away_is_an_error,
];
/// What decides these is the same on both links.
const RESUMPTION: Cases = cases![
    restarts::a_kernel_waits_for_a_volume_that_comes_back_late,
    restarts::a_write_that_has_timed_out_is_never_taken_up,
];
const SHARING: Cases = cases![objects::a_shared_cache_is_to_kernels_as_any_other,];
const INTERRUPTION: Cases = cases![
    failures::an_interrupted_launch_starts_no_further_command,
    failures::a_long_launch_times_out_when_the_service_is_killed,
];
const ENDINGS: Cases = cases![failures::closing_flushes_what_kernels_have_written,];
const ONLY_GPU: Cases = cases![
    faults::io_goes_on_while_the_launching_process_is_stopped,
    failures::a_failure_stops_other_threads_on_its_stream,
    launcher::a_thread_that_has_no_context_is_left_with_none,
];
const GPU_DIRECT: Cases = cases![
    launcher::memory_that_takes_a_registered_address_gets_its_bytes,
    launcher::managed_memory_bounces,
];
const LINK: Cases = cases![
    rdma::only_the_holder_of_an_offer_can_use_it,
    rdma::a_bad_key_or_address_ends_only_that_attachment,
    rdma::an_abort_takes_the_commands_in_the_service_with_it,
    rdma::a_tenant_that_requires_a_direct_path_gets_no_other,
    attestation::the_link_serves_only_while_a_token_holds,
    restarts::a_kernel_outlasts_the_loss_of_the_control_socket,
    restarts::a_kernel_outlasts_a_cut_of_its_link,
    rails::among_eight_rails_the_one_that_reaches_the_service_is_taken,
    rails::a_mismatch_of_mtus_works_or_is_refused_by_name,
    rails::an_infiniband_device_is_found_by_its_ip_address,
    hardware::payloads_are_relaxed_and_read_back_and_the_rings_are_strict,
    hardware::the_link_has_the_services_traffic_class_and_ack_timeout,
    hardware::no_control_verb_of_the_link_runs_on_a_reactor,
    hardware::memory_that_payloads_cannot_reach_makes_the_path_staged,
    hardware::a_switch_that_drops_long_packets_is_found_at_attach_and_counted,
    hardware::status_counts_a_link_that_fails_and_none_that_is_closed,
    hardware::a_buffer_that_the_nic_refuses_bounces_and_is_counted,
    hardware::check_names_the_first_step_that_fails_and_its_remedy,
    rdma::deaths_and_cuts_leak_nothing,
    rdma_commands::the_demo_takes_the_direct_path,
    rdma_commands::check_and_bench_take_both_paths,
    rdma_commands::the_acceptance_test_takes_the_direct_path,
];

const SUITES: [(&str, Threads, Route, &[Cases]); 10] = [
    (
        "cpu",
        Threads::Cpu,
        Route::Shared,
        &[BASIC, DATA, FAULTS, RESTARTS, RESUMPTION, SHARING, INTERRUPTION, ENDINGS],
    ),
    ("cpu_warps", Threads::CpuWarps, Route::Shared, &[BASIC, DATA, FAULTS, INTERRUPTION]),
    ("cpu_copied", Threads::Cpu, Route::CopyEngine(RingMemory::Gpu), &[BASIC, DATA]),
    (
        "gpu",
        Threads::Gpu,
        Route::Shared,
        &[BASIC, DATA, FAULTS, RESTARTS, RESUMPTION, SHARING, INTERRUPTION, ENDINGS, ONLY_GPU],
    ),
    ("gpu_copied", Threads::Gpu, Route::CopyEngine(RingMemory::Gpu), &[BASIC, DATA, GPU_DIRECT]),
    ("gpu_copied_host_rings", Threads::Gpu, Route::CopyEngine(RingMemory::Host), &[BASIC, DATA]),
    ("rdma", Threads::Cpu, Route::Rdma(DataPath::Direct), &[BASIC, DATA, FAULTS, RESTARTS, LINK]),
    ("rdma_staged", Threads::Cpu, Route::Rdma(DataPath::Staged), &[BASIC]),
    ("gpu_rdma", Threads::Gpu, Route::Rdma(DataPath::Direct), &[BASIC, DATA, FAULTS, RESTARTS]),
    ("gpu_rdma_staged", Threads::Gpu, Route::Rdma(DataPath::Staged), &[BASIC]),
];

fn main() {
    if let Ok(control) = std::env::var(faults::ECHO_VARIABLE) {
        return faults::echo(&control);
    }
    let no_gpu =
        if std::env::var_os("FOREBAY_REQUIRE_GPU").is_some() { None } else { GpuInfo::probe(0).err() };
    let no_rdma = fabric::address().is_none();
    let mut trials = Vec::new();
    for (suite, threads, route, cases) in SUITES {
        let ignored =
            (threads == Threads::Gpu && no_gpu.is_some()) || (matches!(route, Route::Rdma(_)) && no_rdma);
        trials.extend(cases.iter().copied().flatten().map(|(name, case)| {
            let run = move || {
                case(Build { threads, route });
                Ok(())
            };
            Trial::test(format!("{suite}::{name}"), run).with_ignored_flag(ignored)
        }));
    }
    let target = |capability| GpuTarget { capability, driver_version: u32::MAX };
    // Only its absence excuses NVRTC, and not even that where a toolkit was named.
    let no_nvrtc = std::env::var_os("CUDA_HOME").is_none()
        && compile_for("", target(90)).is_err_and(|error| error.to_string().contains("is not installed"));
    let nvrtc = Trial::test("nvrtc::every_kernel_compiles", move || {
        for source in [forebay_kernels::BUILTIN_SOURCE, rig::SOURCE, commands::EXAMPLE] {
            compile_for(source, target(90))?;
        }
        // No NVRTC knows this GPU.
        assert!(String::from_utf8(compile_for(commands::EXAMPLE, target(990))?)?.contains(".entry sum_rows"));
        Ok(())
    });
    trials.push(nvrtc.with_ignored_flag(no_nvrtc));

    let mut arguments = Arguments::from_args();
    if !arguments.list && arguments.filter.is_none() {
        no_gpu.inspect(|reason| harness::skip(&format!("the kernel tests on a GPU, since {reason}")));
        if no_nvrtc {
            harness::skip(
                "compiling the kernels with NVRTC, since it is not installed and CUDA_HOME is not set",
            );
        }
        if no_rdma {
            harness::skip(
                "the kernel tests on a NIC, since FOREBAY_TEST_RDMA names none (the stage rdma has a double)",
            );
        }
    }
    // Freeing GPU memory in one test would wait for the spinning kernel of another.
    arguments.test_threads.get_or_insert(1);
    libtest_mimic::run(&arguments, trials).exit();
}
