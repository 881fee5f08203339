// Package cpu sets the CPU affinity of the process or of one thread.
package cpu

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"
)

// ErrUnavailable means that a CPU does not exist or is outside the process's cpuset.
var ErrUnavailable = errors.New("not available to this process")

// Pinned runs f with every thread of the process bound to cpu and with GOMAXPROCS
// adjusted, then restores the affinity. A process that f starts stays bound to cpu.
func Pinned(cpu int, f func() error) error {
	var before unix.CPUSet
	if err := unix.SchedGetaffinity(0, &before); err != nil {
		return fmt.Errorf("read CPU affinity: %w", err)
	}
	if err := bindProcess(singleCPUSet(cpu)); err != nil {
		return wrapPinError(cpu, err)
	}
	return errors.Join(f(), bindProcess(&before))
}

// PinThread locks the calling goroutine to its thread and binds the thread to cpu.
// The thread exits with the goroutine.
func PinThread(cpu int) error {
	runtime.LockOSThread()
	if err := unix.SchedSetaffinity(0, singleCPUSet(cpu)); err != nil {
		return wrapPinError(cpu, err)
	}
	return nil
}

// singleCPUSet returns the set that contains only cpu. It is empty if cpu is out of range.
func singleCPUSet(cpu int) *unix.CPUSet {
	var set unix.CPUSet
	if cpu >= 0 {
		set.Set(cpu)
	}
	return &set
}

func wrapPinError(cpu int, err error) error {
	if errors.Is(err, unix.EINVAL) {
		err = ErrUnavailable
	}
	return fmt.Errorf("pin to CPU %d: %w", cpu, err)
}

// bindProcess sets the affinity of every thread. It repeats until a pass finds no new
// thread, because a thread that is not yet bound may start another.
func bindProcess(set *unix.CPUSet) error {
	bound := map[int]bool{}
	for known := -1; known < len(bound); {
		known = len(bound)
		tasks, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return err
		}
		for _, task := range tasks {
			tid, err := strconv.Atoi(task.Name())
			if err != nil || bound[tid] {
				continue
			}
			if err := unix.SchedSetaffinity(tid, set); err != nil && !errors.Is(err, unix.ESRCH) {
				return err
			}
			bound[tid] = true
		}
	}
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.SetDefaultGOMAXPROCS() // The runtime rereads the affinity only once per second.
	}
	return nil
}
