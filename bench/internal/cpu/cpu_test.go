package cpu

import (
	"errors"
	"os"
	"runtime"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"
)

func TestPinnedBindsEveryThread(t *testing.T) {
	t.Setenv("GOMAXPROCS", "")
	var before, after unix.CPUSet
	if err := unix.SchedGetaffinity(0, &before); err != nil {
		t.Fatal(err)
	}
	first := 0
	for !before.IsSet(first) {
		first++
	}
	err := Pinned(first, func() error {
		if n := runtime.GOMAXPROCS(0); n != 1 {
			t.Errorf("GOMAXPROCS is %d, expected 1", n)
		}
		tasks, err := os.ReadDir("/proc/self/task")
		for _, task := range tasks {
			var set unix.CPUSet
			tid, _ := strconv.Atoi(task.Name())
			if unix.SchedGetaffinity(tid, &set) == nil && set != *singleCPUSet(first) {
				t.Errorf("thread %d may use %d CPUs", tid, set.Count())
			}
		}
		return err
	})
	if err := errors.Join(err, unix.SchedGetaffinity(0, &after)); err != nil || after != before {
		t.Errorf("%d CPUs afterwards (%v), expected %d", after.Count(), err, before.Count())
	}
}

func TestPinnedRejectsUnavailableCPU(t *testing.T) {
	for _, cpu := range []int{-1, 1 << 20} {
		if err := Pinned(cpu, func() error { return nil }); !errors.Is(err, ErrUnavailable) {
			t.Errorf("CPU %d: error %v, expected ErrUnavailable", cpu, err)
		}
	}
}
