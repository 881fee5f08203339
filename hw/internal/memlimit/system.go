package memlimit

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
)

// A constraint is one limit on the process's memory.
type constraint struct {
	availableBytes int
	description    string
}

// A cgroupVersion names the memory controller's files in one version of the cgroup API.
type cgroupVersion struct {
	limitFile, usageFile string
	reclaimableKeys      []string // in memory.stat, including descendants; they exclude shmem
}

var (
	cgroupV1 = cgroupVersion{"memory.limit_in_bytes", "memory.usage_in_bytes", []string{"total_inactive_file", "total_active_file"}}
	cgroupV2 = cgroupVersion{"memory.max", "memory.current", []string{"inactive_file", "active_file", "slab_reclaimable"}}
)

// A system reads memory limits from /proc and the cgroup file systems. A limit whose files
// are unreadable is ignored. It is not safe for concurrent use.
type system struct {
	root   string              // "/" except in tests
	mounts []*procfs.MountInfo // cached, because a container host has thousands
}

// findTightestConstraint returns the constraint with the fewest available bytes.
func (s *system) findTightestConstraint() constraint {
	tightest := constraint{math.MaxInt, "the size of the address space"}
	proc, err := procfs.NewFS(filepath.Join(s.root, "proc"))
	if err != nil {
		return tightest
	}
	if info, err := proc.Meminfo(); err == nil && info.MemAvailableBytes != nil {
		tightest = constraint{int(*info.MemAvailableBytes), "the host's MemAvailable"}
	}
	version, mountPoint, path := s.findMemoryCgroup(proc)
	if version == nil {
		return tightest
	}
	for ; ; path = filepath.Dir(path) {
		if c, ok := version.readConstraint(filepath.Join(mountPoint, path), path == "."); ok && c.availableBytes < tightest.availableBytes {
			tightest = c
		}
		if path == "." {
			return tightest
		}
		// Before Linux 5.11, a v1 cgroup can exempt its descendants from its limit.
		if enabled, ok := readInt(filepath.Join(mountPoint, filepath.Dir(path), "memory.use_hierarchy")); ok && enabled == 0 {
			return tightest
		}
	}
}

var mountPathUnescaper = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

// findMemoryCgroup returns the process's memory cgroup as a path relative to mountPoint,
// or a nil version if that cgroup is not mounted.
func (s *system) findMemoryCgroup(proc procfs.FS) (version *cgroupVersion, mountPoint, path string) {
	self, err := proc.Self()
	if err != nil {
		return nil, "", ""
	}
	cgroups, _ := self.Cgroups() // nil on error
	version = &cgroupV1
	index := slices.IndexFunc(cgroups, func(c procfs.Cgroup) bool { return slices.Contains(c.Controllers, "memory") })
	if index < 0 {
		version = &cgroupV2
		if index = slices.IndexFunc(cgroups, func(c procfs.Cgroup) bool { return c.HierarchyID == 0 }); index < 0 {
			return nil, "", ""
		}
	}
	if s.mounts == nil {
		s.mounts, _ = proc.GetMounts() // nil on error, so the next call retries
	}
	for _, mount := range s.mounts {
		_, hasMemory := mount.SuperOptions["memory"]
		if version == &cgroupV1 && mount.FSType == "cgroup" && hasMemory || version == &cgroupV2 && mount.FSType == "cgroup2" {
			path, err := filepath.Rel(mountPathUnescaper.Replace(mount.Root), cgroups[index].Path)
			if err == nil && filepath.IsLocal(path) {
				return version, filepath.Join(s.root, mountPathUnescaper.Replace(mount.MountPoint)), path
			}
		}
	}
	return nil, "", ""
}

// readConstraint reads the limit of the cgroup at directory, if it has one.
func (v *cgroupVersion) readConstraint(directory string, isMountRoot bool) (c constraint, ok bool) {
	limit, hasLimit := readInt(filepath.Join(directory, v.limitFile)) // v2 writes "max" for none.
	if !hasLimit {
		return c, false
	}
	usage, hasUsage := readInt(filepath.Join(directory, v.usageFile))
	stat, err := os.ReadFile(filepath.Join(directory, "memory.stat"))
	if !hasUsage || err != nil {
		return c, false
	}
	limitName := v.limitFile
	for line := range strings.Lines(string(stat)) {
		key, text, _ := strings.Cut(strings.TrimSpace(line), " ")
		switch value, err := strconv.Atoi(text); {
		case err != nil:
		case slices.Contains(v.reclaimableKeys, key):
			usage -= value
		case key == "hierarchical_memory_limit" && isMountRoot && value < limit: // of an ancestor outside the mount
			limit, limitName = value, key
		}
	}
	return constraint{limit - max(usage, 0), fmt.Sprintf("the limit of cgroup %s (%s is %d)", directory, limitName, limit)}, true
}

func readInt(path string) (value int, ok bool) {
	text, err := os.ReadFile(path)
	if err == nil {
		value, err = strconv.Atoi(strings.TrimSpace(string(text)))
	}
	return value, err == nil
}
