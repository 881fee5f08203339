package soft_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func openPD(t *testing.T) (hw.Device, hw.PD) {
	t.Helper()
	device := assert.Must(soft.Open(soft.Config{Name: fmt.Sprint("shm:memory-test-", os.Getpid())}))(t)
	t.Cleanup(func() { assert.OK(t, device.Close()) })
	return device, assert.Must(device.NewPD())(t)
}

func isMapped(mem []byte) (mapped bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { mapped = recover() == nil }()
	mem[0]++
	return true
}

func TestRetainDefersUnmapUntilLastRelease(t *testing.T) {
	for _, target := range []string{"region", "device", "parent region"} {
		t.Run(target, func(t *testing.T) {
			device, pd := openPD(t)
			parent := assert.Must(pd.Alloc(4096, hw.FullAccess))(t)
			mr := parent
			if target == "parent region" {
				mr = assert.Must(pd.Register(parent.Bytes()[8:], hw.LocalWrite))(t)
			}
			mr.Release() // It has no reference to drop.
			assert.Equal(t, "Retain twice", [2]bool{mr.Retain(), mr.Retain()}, [2]bool{true, true})
			if target == "device" {
				assert.OK(t, device.Close())
			} else {
				assert.OK(t, errors.Join(mr.Close(), parent.Close()))
			}
			assert.Error(t, pd.CheckSGE(mr.SGE(0, 1), 0), hw.ErrInvalid, "not registered")
			assert.Equal(t, "Retain after Close", mr.Retain(), false)
			mr.Release()
			assert.Equal(t, "mapped with one reference", isMapped(mr.Bytes()), true)
			mr.Release()
			assert.Equal(t, "mapped with no reference", isMapped(mr.Bytes()), false)
		})
	}
}

const (
	cgroupVariable = "DPENG_TEST_CGROUP"
	cgroupLimit    = 256 << 20
)

// createLimitedCgroup returns a new cgroup whose parent, also new, has cgroupLimit.
func createLimitedCgroup(t *testing.T) (directory string) {
	t.Helper()
	mountPoint, limitFile := "/sys/fs/cgroup", "memory.max"
	cgroups := assert.Must(assert.Must(procfs.Self())(t).Cgroups())(t)
	index := slices.IndexFunc(cgroups, func(c procfs.Cgroup) bool { return slices.Contains(c.Controllers, "memory") })
	if index >= 0 {
		mountPoint, limitFile = "/sys/fs/cgroup/memory", "memory.limit_in_bytes"
	}
	parent := filepath.Join(mountPoint, cgroups[max(index, 0)].Path, fmt.Sprint("dpeng-test-", os.Getpid()))
	if index < 0 { // In v2 a cgroup with processes cannot pass a controller to its children.
		parent = filepath.Join(mountPoint, filepath.Base(parent))
	}
	directory = filepath.Join(parent, "leaf")
	for _, path := range []string{parent, directory} {
		assert.OK(t, os.Mkdir(path, 0o755))
		t.Cleanup(func() { assert.WaitUntil(t, "removal of "+path, func() bool { return os.Remove(path) == nil }) })
	}
	assert.OK(t, os.WriteFile(filepath.Join(parent, limitFile), []byte(strconv.Itoa(cgroupLimit)), 0))
	return directory
}

func TestCgroupLimitReturnsErrLimit(t *testing.T) {
	cgroup := os.Getenv(cgroupVariable)
	if cgroup == "" {
		assert.SkipUnless(t, "root", os.Geteuid() == 0)
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", "-test.timeout=2m")
		child.Env = append(os.Environ(), cgroupVariable+"="+createLimitedCgroup(t))
		child.Stdout, child.Stderr = t.Output(), t.Output()
		assert.OK(t, child.Run())
		return
	}
	assert.OK(t, os.WriteFile(filepath.Join(cgroup, "cgroup.procs"), []byte(strconv.Itoa(os.Getpid())), 0))
	mapMemory := func(t *testing.T, fd, size, flags int) []byte {
		mem := assert.Must(unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, flags))(t)
		t.Cleanup(func() { assert.OK(t, unix.Munmap(mem)) })
		return mem
	}

	t.Run("one Alloc", func(t *testing.T) {
		_, pd := openPD(t)
		err := assert.Err(pd.Alloc(2*cgroupLimit, 0))
		assert.Error(t, err, hw.ErrLimit, "536870912 bytes requested")
		assert.Contains(t, err.Error(), "available under the limit of cgroup "+filepath.Dir(cgroup)+" ", "is 268435456")
	})
	for size, minCount := range map[int]int64{100 << 20: 2, 1 << 20: 150} {
		t.Run(fmt.Sprint("concurrent Allocs of ", size), func(t *testing.T) {
			_, pd := openPD(t)
			var workers sync.WaitGroup
			var regionCount atomic.Int64
			for range 8 {
				workers.Go(func() {
					for {
						if _, err := pd.Alloc(size, hw.LocalWrite); err != nil {
							assert.Error(t, err, hw.ErrLimit, "cgroup")
							return
						}
						regionCount.Add(1)
					}
				})
			}
			workers.Wait()
			if regionCount.Load() < minCount {
				t.Errorf("%d Allocs succeeded, expected at least %d", regionCount.Load(), minCount)
			}
		})
	}
	t.Run("Register of anonymous memory", func(t *testing.T) {
		mem := mapMemory(t, -1, 2*cgroupLimit, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		_, pd := openPD(t)
		assert.Error(t, assert.Err(pd.Register(mem, hw.LocalWrite)), hw.ErrLimit, "cgroup")
		for range 2 { // The second time, the pages are resident and exceed the available memory.
			assert.Must(pd.Register(mem[:160<<20], hw.LocalWrite))(t)
		}
	})
	t.Run("page cache is reclaimable", func(t *testing.T) {
		file := assert.Must(os.Create(filepath.Join(t.TempDir(), "sparse")))(t)
		defer func() { assert.OK(t, file.Close()) }()
		var stat unix.Statfs_t
		if assert.OK(t, unix.Fstatfs(int(file.Fd()), &stat)); stat.Type == unix.TMPFS_MAGIC {
			t.Skip("the temporary directory is a tmpfs, whose pages are not reclaimable")
		}
		const size = cgroupLimit + 32<<20
		assert.OK(t, file.Truncate(size))
		mem := mapMemory(t, int(file.Fd()), size, unix.MAP_SHARED)
		_, pd := openPD(t)
		assert.Must(pd.Register(mem, hw.RemoteRead))(t)
		assert.Must(pd.Alloc(cgroupLimit/2, hw.LocalWrite))(t)
	})
}
