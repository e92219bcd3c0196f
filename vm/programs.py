"""What the guest's jobs run."""

WAIT = "until [ -e /tmp/go ]; do sleep 0.5; done"

# It needs its named semaphores again after the wait, as a DataLoader does at each epoch.
USES_SHARED_MEMORY = """\
#!/usr/bin/python3
import multiprocessing, os, time
from multiprocessing import shared_memory

def work(queue, name):
    memory = shared_memory.SharedMemory(name)
    queue.put(bytes(memory.buf[:2]))

if __name__ == "__main__":
    context, memory = multiprocessing.get_context("spawn"), shared_memory.SharedMemory(create=True, size=2)
    queue, memory.buf[:2] = context.Queue(), b"ok"
    print("ready")
    while not os.path.exists("/tmp/go"):
        time.sleep(0.5)
    context.Process(target=work, args=(queue, memory.name)).start()
    print(queue.get(timeout=120).decode(), os.path.isdir(os.environ["XDG_RUNTIME_DIR"]))
    memory.unlink()
"""

# The first argument is how many seconds saving takes. With a checkpoint it has nothing left to do.
SAVES_A_CHECKPOINT = """\
#!/bin/bash
checkpoint=$HOME/checkpoint-$GFLOW_JOB_ID
[ -e "$checkpoint" ] && exec echo resumed
trap 'echo TERM; sleep "$1"; touch "$checkpoint"; echo saved; exit 0' TERM
echo training
while true; do sleep 1 & wait; done
"""

# Prints the GPUs that the device policy lets it open. With no driver, such a node gives "No such device".
LISTS_GPUS = """\
#!/bin/bash
echo gpus: $(for n in 0 1 2 3; do head -c 0 /dev/nvidia$n 2>&1 | grep -q "not permitted" || echo $n; done)
"""

FORKS_UNTIL_REFUSED = """\
#!/usr/bin/python3
import os, time
for children in range(200):
    try:
        os.fork() or time.sleep(999)
    except BlockingIOError:
        break
print("children:", children)
while not os.path.exists("/tmp/go"):
    time.sleep(0.5)
"""

TAKES_MEMORY = """\
#!/usr/bin/python3
import os, sys, time
kept = [b"x" * 2**20 for _ in range(int(sys.argv[1]))]
print("taken")
while not os.path.exists("/tmp/go"):
    time.sleep(0.5)
"""
