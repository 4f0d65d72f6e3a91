//! Any bytes are an error, or a log whose events can be replayed.

#![no_main]

use subpool_log::Kind;

/// A start for each format, which the fuzzer would be slow to find.
const STARTS: [&[u8]; 5] = [
    b"",
    b"Action,Pointer,Size,Stream\nallocate,1,8,0\n",
    b"Time,Action,Pointer,Size,Stream,Key,Align,Detail\n0,begin,0,0,0,0,0,version=2\n0,open,0,0,0,0,0,\n",
    b"id,lower,upper,size\na,0,1,8\n",
    b"\x80\x04}\x8c\x0ddevice_traces]](}(\x8c\x06action\x8c\x05alloc\x8c\x04addrK\x01\x8c\x04sizeK\x08\x8c\x06streamK\x00u",
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let read = |start: &&[u8]| subpool_log::read(&[start, bytes].concat()[..], None).ok();
    for log in STARTS.iter().filter_map(read).flatten() {
        let (mut slots, mut peak) = (vec![0; log.slots], 0);
        for event in &log.events {
            assert!((event.stream as usize) < log.streams || event.stream == u32::MAX);
            if event.kind == Kind::Other {
                assert!((event.slot as usize) < log.others.len());
                continue;
            }
            let slot = &mut slots[event.slot as usize];
            assert!(event.size > 0);
            assert_eq!(*slot, if event.kind == Kind::Free { event.size } else { 0 });
            *slot = event.size - *slot;
            peak = peak.max(slots.iter().sum());
        }
        assert_eq!(peak, log.peak_live);
    }
});
