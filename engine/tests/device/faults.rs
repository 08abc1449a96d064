//! Failures that only the test driver can stage. They are the process's, so run these one by one.

use std::ffi::{CString, c_char};
use std::time::Duration;

use rewarm::Error;
use rewarm::codec::Dtype;
use rewarm::device::Gpu;

use crate::rig::{self, Paged, Stored, capture, floats, gpu, restore};

const OUT_OF_MEMORY: i64 = 2;
const UNKNOWN: i64 = 999;

pub fn set(name: &str, value: i64) {
    let set: extern "C" fn(*const c_char, i64) =
        rig::function(&gpu(), ["test_driver_set"; 2]).expect("this needs the test driver");
    set(CString::new(name).unwrap().as_ptr(), value);
}

pub fn get(name: &str) -> i64 {
    let get: extern "C" fn(*const c_char) -> i64 =
        rig::function(&gpu(), ["test_driver_get"; 2]).expect("this needs the test driver");
    get(CString::new(name).unwrap().as_ptr())
}

#[test]
#[ignore = "needs the test driver"]
fn any_driver_call_may_fail_and_the_gpu_stays_usable() {
    let gpu = gpu();
    let values = [floats(Dtype::Bf16, 9000, 1)];
    let (stored, paged) =
        (Stored::encode(Dtype::Bf16, &values), [Paged::new(&gpu, 9000, (5000, 8))]);
    let round_trip =
        || restore(&gpu, &stored, &paged).and_then(|_| capture(&gpu, Dtype::Bf16, &paged));
    round_trip().unwrap();
    let mut errors = 0;
    for passing in 0.. {
        set("failed", 0);
        set("pass.*", passing);
        set("fail.*", UNKNOWN);
        let outcome = round_trip();
        set("fail.*", 0);
        assert_eq!(get("queued"), 0, "work outlived its transfer");
        match outcome {
            Ok(captured) => assert!(captured.decode(&values) == values),
            Err(Error::Device(message)) if message.ends_with("(999)") => errors += 1,
            Err(other) => panic!("{other}"),
        }
        if get("failed") == 0 {
            break;
        }
    }
    assert!(errors >= 5, "{errors}");
}

#[test]
#[ignore = "needs the test driver"]
fn a_full_gpu_fails_the_transfer_until_there_is_room() {
    let gpu = Gpu::open(1).unwrap();
    let values = [floats(Dtype::Bf16, 9000, 1)];
    let (stored, paged) =
        (Stored::encode(Dtype::Bf16, &values), [Paged::new(&gpu, 9000, (5000, 8))]);
    set("fail.allocate", OUT_OF_MEMORY);
    let message = restore(&gpu, &stored, &paged).unwrap_err().to_string();
    assert!(message.contains("on GPU 1") && message.contains("out of memory"), "{message}");
    set("fail.allocate", 0);
    assert_eq!(restore(&gpu, &stored, &paged).unwrap(), [true]);

    // With no room for more staging memory, transfers share what there is.
    set("fail.allocate", OUT_OF_MEMORY);
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| assert_eq!(restore(&gpu, &stored, &paged).unwrap(), [true]));
        }
    });
    set("fail.allocate", 0);
}

#[test]
#[ignore = "needs the test driver"]
fn a_stuck_stream_fails_the_transfer_and_nothing_is_written_later() {
    let gpu = gpu();
    let stored = Stored::encode(Dtype::Bytes, &[vec![7; 100]]);
    let (paged, other) = ([Paged::new(&gpu, 100, (100, 1))], Paged::new(&gpu, 1, (1, 1)));
    let (before, stream) = (paged[0].read(), rig::CallerStream::new(&gpu, &[1]));
    stream.write_after(Duration::from_millis(10_500), other.fragments[0]);
    let message = rig::restore_after(&gpu, stream.handle, &stored, &paged).unwrap_err().to_string();
    assert!(message.contains("the caller's stream"), "{message}");
    rig::capture_after(&gpu, stream.handle, Dtype::Bytes, &[other]).unwrap();
    assert_eq!(paged[0].read(), before);
}

#[test]
#[ignore = "needs the test driver"]
fn a_stuck_stream_of_ours_cannot_overwrite_what_the_caller_writes_next() {
    let gpu = gpu();
    let stored = Stored::encode(Dtype::Bytes, &[vec![7; 100]]);
    let paged = [Paged::new(&gpu, 100, (100, 1))];
    let stream = rig::CallerStream::new(&gpu, &[1; 100]);
    let write = || stream.write_after(Duration::ZERO, paged[0].fragments[0]);
    let read = || {
        rig::capture_after(&gpu, stream.handle, Dtype::Bytes, &paged).unwrap();
        paged[0].read()
    };
    write();
    let written = read();
    set("hang_all_but", stream.handle as i64);
    let message = rig::restore_after(&gpu, stream.handle, &stored, &paged).unwrap_err().to_string();
    assert!(message.contains("no progress"), "{message}");
    write();
    std::thread::sleep(Duration::from_millis(200));
    set("hang_all_but", 0);
    while get("queued") > 0 {
        std::thread::yield_now();
    }
    assert_eq!(read(), written);
}

#[test]
#[ignore = "needs the test driver"]
fn direct_reads_are_used_only_where_the_probe_finds_them_real() {
    let gpu = gpu();
    let probe = |fault: &str| {
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        set(fault, 5008);
        let status = gpu.direct_reads(dir.path());
        set(fault, 0);
        assert_eq!(std::fs::read_dir(&dir).unwrap().count(), 0);
        status
    };
    for (fault, cause) in
        [("emulate", "emulated"), ("misread", "wrong bytes"), ("fail.file_read", "-5008")]
    {
        let status = probe(fault);
        assert!(!status.in_use && status.why.contains(cause), "{status:?}");
    }
    assert!(!gpu.report().direct_reads.in_use);
    assert!(probe("nothing").in_use && gpu.report().direct_reads.in_use);
}
