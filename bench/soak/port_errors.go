package soak

import (
	"io/fs"
	"maps"
	"path"
	"regexp"
	"strconv"
	"strings"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/internal/sysfs"
)

const retransmitsKey = "retransmits"

// portErrors accumulates the increase of a port's error counters. It adds the difference
// between consecutive readings, so a counter that wraps or is reset loses at most one interval.
type portErrors struct {
	read            func() map[string]uint64
	last, increases map[string]uint64
}

func monitorPortErrors(e *engine.Engine, port int) *portErrors {
	device := e.Info()
	return newPortErrors(func() map[string]uint64 {
		c, err := e.Counters(port)
		if err != nil {
			return nil // The engine is closed.
		}
		all := map[string]uint64{}
		if device.Software {
			all = map[string]uint64{
				"timeouts": c.Timeouts, "duplicates": c.Duplicates, "out_of_order": c.OutOfOrder, "rnr_naks": c.RNRNAKs, "refused": c.Refused,
			}
			maps.Insert(all, c.Drops())
		} else {
			readErrorCounters(all, sysfs.Host, path.Join("class/infiniband", device.Name, "ports", strconv.Itoa(port)))
		}
		all[retransmitsKey] = c.Retransmits
		return all
	})
}

func newPortErrors(read func() map[string]uint64) *portErrors {
	return &portErrors{read: read, last: read(), increases: map[string]uint64{}}
}

// update reads the counters, and returns the total increase of each that has increased.
func (p *portErrors) update() map[string]uint64 {
	for name, now := range p.read() {
		before, known := p.last[name]
		if now < before {
			before = 0
		}
		if p.last[name] = now; known && now > before {
			p.increases[name] += now - before
		}
	}
	return maps.Clone(p.increases)
}

// errorCounterPattern selects the error counters by name, because each driver has its own set.
var errorCounterPattern = regexp.MustCompile(`err|discard|drop|downed|duplicate|out_of|retr|timeout|nak|rnr`)

func readErrorCounters(into map[string]uint64, sys fs.FS, port string) {
	files, _ := fs.Glob(sys, port+"/*counters/*") // The pattern is valid.
	for _, file := range files {
		if name := path.Base(file); errorCounterPattern.MatchString(name) {
			text, _ := fs.ReadFile(sys, file) // A driver may list a counter that cannot be read.
			if n, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); err == nil {
				into[name] = n
			}
		}
	}
}
