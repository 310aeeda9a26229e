//! Counts heap bytes in use, but only after the first `read_allocated_bytes`, so that timed workloads pay one
//! predictable branch.

#![allow(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;
static IS_COUNTING: AtomicBool = AtomicBool::new(false);
static ALLOCATED_BYTES: AtomicI64 = AtomicI64::new(0);

/// Bytes allocated minus bytes freed since the first call.
pub fn read_allocated_bytes() -> i64 {
    IS_COUNTING.store(true, Relaxed);
    ALLOCATED_BYTES.load(Relaxed)
}

struct CountingAllocator;

#[inline]
fn record_allocation(bytes: i64) {
    if IS_COUNTING.load(Relaxed) {
        ALLOCATED_BYTES.fetch_add(bytes, Relaxed);
    }
}

// SAFETY: every method passes its arguments to the system allocator unchanged, and returns its result.
unsafe impl GlobalAlloc for CountingAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record_allocation(layout.size() as i64);
        unsafe { System.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        record_allocation(layout.size() as i64);
        unsafe { System.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        record_allocation(new_size as i64 - layout.size() as i64);
        unsafe { System.realloc(block, layout, new_size) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        record_allocation(-(layout.size() as i64));
        unsafe { System.dealloc(block, layout) }
    }
}
