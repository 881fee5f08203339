package memlimit

import (
	"math"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestFindTightestConstraint(t *testing.T) {
	const (
		mountV2     = "30 1 0:26 / /cg rw - cgroup2 cgroup2 rw\n"
		mountV1     = "31 1 0:27 / /cpu rw - cgroup cgroup rw,cpu\n32 1 0:28 / /mem rw - cgroup cgroup rw,memory\n"
		unlimitedV1 = "9223372036854771712\n"
	)
	for name, c := range map[string]struct {
		cgroup, mountinfo string
		files             map[string]string
		expectedBytes     int
		expectedText      string
	}{
		"no cgroup": {"", "", nil, 1024000, "MemAvailable"},
		"no limit is readable": {"0::/a\n", mountV2, map[string]string{"proc/meminfo": "", "cg/a/memory.max": "100\n"},
			math.MaxInt, "address space"},
		"v2 limit above the host's": {"0::/a\n", mountV2, map[string]string{
			"cg/a/memory.max": "9000000\n", "cg/a/memory.current": "1\n", "cg/a/memory.stat": "",
		}, 1024000, "MemAvailable"},
		"v2 page cache is available and shmem is not": {"0::/a\n", mountV2, map[string]string{
			"cg/a/memory.max": "9000\n", "cg/a/memory.current": "9000\n",
			"cg/a/memory.stat": "file 5000\nshmem 2000\ninactive_file 1000\nactive_file 2000\nslab_reclaimable 30\n",
		}, 3030, "/cg/a (memory.max is 9000)"},
		"v2 ancestor": {"0::/a/b/c\n", mountV2, map[string]string{
			"cg/a/b/c/memory.max": "5000\n", "cg/a/b/c/memory.current": "1000\n", "cg/a/b/c/memory.stat": "",
			"cg/a/b/memory.max": "max\n", "cg/a/b/memory.current": "1000\n", "cg/a/b/memory.stat": "",
			"cg/a/memory.max": "9000\n", "cg/a/memory.current": "8000\n", "cg/a/memory.stat": "",
		}, 1000, "/cg/a (memory.max is 9000)"},
		"v2 cgroup namespace": {"0::/\n", mountV2, map[string]string{
			"cg/memory.max": "9000\n", "cg/memory.current": "2000\n", "cg/memory.stat": "",
		}, 7000, "/cg (memory.max is 9000)"},
		"cgroup outside the mount": {"0::/b\n", "30 1 0:26 /a /cg rw - cgroup2 cgroup2 rw\n", map[string]string{
			"cg/memory.max": "9000\n", "cg/memory.current": "2000\n", "cg/memory.stat": "",
		}, 1024000, "MemAvailable"},
		"v1 ancestor in a hybrid hierarchy": {"0::/\n4:memory:/a/b\n1:cpu:/\n", mountV2 + mountV1, map[string]string{
			"mem/a/b/memory.limit_in_bytes": unlimitedV1, "mem/a/b/memory.usage_in_bytes": "10\n", "mem/a/b/memory.stat": "hierarchical_memory_limit 9000\n",
			"mem/a/memory.limit_in_bytes": "9000\n", "mem/a/memory.usage_in_bytes": "8000\n", "mem/a/memory.use_hierarchy": "1\n",
			"mem/a/memory.stat": "inactive_file 1\ntotal_inactive_file 100\ntotal_active_file 200\n",
		}, 1300, "/mem/a (memory.limit_in_bytes is 9000)"},
		"v1 ancestor without use_hierarchy": {"4:memory:/a/b\n", mountV1, map[string]string{
			"mem/a/memory.limit_in_bytes": "9000\n", "mem/a/memory.usage_in_bytes": "8000\n", "mem/a/memory.stat": "", "mem/a/memory.use_hierarchy": "0\n",
		}, 1024000, "MemAvailable"},
		"v1 container with a hidden ancestor": {`4:memory:/pod\x2d1/c` + "\n", `32 1 0:28 /pod\134x2d1/c /mem rw - cgroup cgroup rw,memory` + "\n", map[string]string{
			"mem/memory.limit_in_bytes": unlimitedV1, "mem/memory.usage_in_bytes": "1000\n", "mem/memory.stat": "hierarchical_memory_limit 9000\n",
		}, 8000, "hierarchical_memory_limit is 9000"},
	} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			common := map[string]string{"proc/meminfo": "MemAvailable: 1000 kB\n", "proc/1/cgroup": c.cgroup, "proc/1/mountinfo": c.mountinfo}
			for _, files := range []map[string]string{common, c.files} {
				for path, content := range files {
					assert.OK(t, os.MkdirAll(filepath.Join(root, filepath.Dir(path)), 0o700))
					assert.OK(t, os.WriteFile(filepath.Join(root, path), []byte(content), 0o600))
				}
			}
			assert.OK(t, os.Symlink("1", filepath.Join(root, "proc/self")))
			actual := (&system{root: root}).findTightestConstraint()
			assert.Equal(t, "availableBytes", actual.availableBytes, c.expectedBytes)
			assert.Contains(t, actual.description, c.expectedText)
		})
	}
}

func TestSmallReservationsShareOneMeasurement(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		measurementCount, availableBytes := 0, 1<<30
		tracker := newReservationTracker(func() constraint {
			measurementCount++
			return constraint{availableBytes, "the test's limit"}
		})
		for range 200 {
			assert.Must(tracker.reserve(256 << 10))(t)()
		}
		assert.Equal(t, "measurements", measurementCount, 1)

		availableBytes = headroom
		time.Sleep(creditLifetime + 1)
		assert.Error(t, assert.Err(tracker.reserve(100)), hw.ErrLimit, "100 bytes requested, 0 available under the test's limit")
	})
}

func TestReserveWaitsForPendingReservationsThatDecideTheResult(t *testing.T) {
	for finalAvailableMiB, expected := range map[int]error{600: nil, 300: hw.ErrLimit} {
		synctest.Test(t, func(t *testing.T) {
			availableMiB := 1000
			tracker := newReservationTracker(func() constraint { return constraint{availableMiB << 20, ""} })
			release := assert.Must(tracker.reserve(400 << 20))(t)
			availableMiB = 700 // The first reservation is partly faulted in.
			result := make(chan error, 1)
			go func() { result <- assert.Err(tracker.reserve(400 << 20)) }()
			synctest.Wait()
			assert.Equal(t, "results before the release", len(result), 0)
			assert.Must(tracker.reserve(1 << 20))(t)()
			synctest.Wait()

			availableMiB = finalAvailableMiB
			release()
			if expected == nil {
				assert.OK(t, <-result)
			} else {
				assert.Error(t, <-result, expected, "")
			}
		})
	}
}

func TestCountUntouchedBytes(t *testing.T) {
	const size = 80 << 20 // more than one call of mincore
	pageSize := os.Getpagesize()
	file := assert.Must(os.Create(filepath.Join(t.TempDir(), "sparse")))(t)
	defer func() { assert.OK(t, file.Close()) }()
	assert.OK(t, file.Truncate(size))
	for name, c := range map[string]struct{ fd, flags, expectedRead, expectedWrite int }{
		"private anonymous": {-1, unix.MAP_PRIVATE | unix.MAP_ANONYMOUS, 0, size - 2*pageSize},
		"shared anonymous":  {-1, unix.MAP_SHARED | unix.MAP_ANONYMOUS, size - 2*pageSize, size - 2*pageSize},
		"file":              {int(file.Fd()), unix.MAP_SHARED, 0, 0},
	} {
		mem := assert.Must(unix.Mmap(c.fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, c.flags))(t)
		_ = unix.Madvise(mem, unix.MADV_NOHUGEPAGE) // It fails only where there are no huge pages.
		mem[pageSize], mem[size-1] = 1, 1
		assert.Equal(t, name+", read", countUntouchedBytes(mem[1:], false), c.expectedRead)
		assert.Equal(t, name+", write", countUntouchedBytes(mem[1:], true), c.expectedWrite)
		assert.OK(t, unix.Munmap(mem))
	}
}
