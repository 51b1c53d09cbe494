//! Standard error, which blocks when it is a full pipe or a paused terminal.
//!
//! A process that looks after a lock must not wait for that. It calls [`detach`], and from then on
//! only a thread that does nothing else writes there.

use std::{
    collections::VecDeque,
    io::{self, Write},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};

/// How many lines may wait. The oldest make room, as the last ones say how the command ended.
const BACKLOG: usize = 1024;
/// How long a slow reader gets at the end. One that never reads must not keep the exit code back.
const LAST_CALL: Duration = Duration::from_secs(2);

static DETACHED: AtomicBool = AtomicBool::new(false);
static QUEUE: Mutex<Queue> = Mutex::new(Queue { lines: VecDeque::new(), writing: false });
static CHANGED: Condvar = Condvar::new();

struct Queue {
    lines: VecDeque<String>,
    writing: bool,
}

/// Starts the thread, which inherits the caller's blocked signals.
pub fn detach() -> io::Result<()> {
    thread::Builder::new().name("fairlock-stderr".to_owned()).spawn(write_queued)?;
    DETACHED.store(true, Ordering::Relaxed);
    Ok(())
}

/// Writes a line in one piece, so that it does not mix with other processes'.
pub fn write(line: String) {
    if !DETACHED.load(Ordering::Relaxed) {
        return write_now(&line);
    }
    let mut queue = QUEUE.lock();
    if queue.lines.len() == BACKLOG {
        queue.lines.pop_front();
    }
    queue.lines.push_back(line);
    CHANGED.notify_all();
}

/// Waits for the lines so far to be written, but no longer than `timeout`.
pub fn flush(timeout: Duration) {
    let busy = |queue: &mut Queue| queue.writing || !queue.lines.is_empty();
    CHANGED.wait_while_for(&mut QUEUE.lock(), busy, timeout);
}

/// Call this once the key is released, before the process ends.
pub fn finish() {
    flush(LAST_CALL);
}

fn write_queued() {
    let mut queue = QUEUE.lock();
    loop {
        while let Some(line) = queue.lines.pop_front() {
            queue.writing = true;
            MutexGuard::unlocked(&mut queue, || write_now(&line));
            queue.writing = false;
        }
        CHANGED.notify_all();
        CHANGED.wait(&mut queue);
    }
}

fn write_now(line: &str) {
    // A message that cannot be written must not stop the lock from being looked after.
    io::stderr().write_all(line.as_bytes()).ok();
}
