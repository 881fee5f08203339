package shm

import (
	"errors"
	"os"
	"slices"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/internal/memutil"
)

// A process cannot interrupt another's copy. When access is revoked from a peer that is
// stopped during a write, the responder instead replaces the pages under that write
// with private copies. The rest of the write then goes to pages that the responder no longer maps.

const (
	// copyTimeout is how long the responder waits, with the HCA's lock held, for a write
	// to finish. A running peer needs less than 0.1 ms.
	copyTimeout      = 5 * time.Millisecond
	copyPollInterval = 50 * time.Microsecond
	// maxEvictionDepth bounds the nested evictions of one peer. A peer that resumes during
	// its eviction can start another write to the same pages, which must be evicted too.
	maxEvictionDepth = 4
)

// A hazard describes the requester's copy in progress: the region's key, the number of
// valid entries in side.targets (0 for a read) and the responder's QP. It is zero
// between copies.
type hazard uint64

// The values with which the responder replaces a hazard.
const (
	evictedFromQP     = ^hazard(0)
	evictedFromRegion = ^hazard(1)
)

func newHazard(key hw.Key, qpn hw.QPN, targetCount int) hazard {
	return hazard(key)<<32 | hazard(targetCount)<<24 | hazard(qpn)
}

func (h hazard) key() hw.Key      { return hw.Key(h >> 32) }
func (h hazard) targetCount() int { return min(int(uint8(h>>24)), maxTargets) }
func (h hazard) qpn() hw.QPN      { return hw.QPN(h & mask24) }
func (h hazard) isEviction() bool { return h >= evictedFromRegion }

// A target is the offset and length, within its region, of one write under a hazard.
type target uint64

const (
	maxTargets       = 64
	targetLengthBits = 20 // enough for maxBatchBytes
)

func newTarget(offset uint64, length uint32) target {
	return target(offset<<targetLengthBits) | target(length)
}

// findTargetPages returns the page ranges of region that the peer's writes under h cover.
func (s *session) findTargetPages(h hazard, region *hca.Region) (pages []hca.Extent) {
	pageSize := os.Getpagesize()
	for _, t := range s.theirs.targets[:h.targetCount()] {
		offset, length := int(t>>targetLengthBits), int(t&(1<<targetLengthBits-1))
		if length > 0 && offset+length <= len(region.Mem) {
			pages = append(pages, hca.Extent{Start: offset &^ (pageSize - 1), End: memutil.AlignUp(offset+length, pageSize)})
		}
	}
	return pages
}

// evictPeers stops the copies whose hazards match, among sessions. The caller has already
// ensured that no matching copy can start.
func (l *link) evictPeers(sessions []*session, matches func(*session, hazard) bool) {
	deadline := l.hca.Now() + copyTimeout
	for _, s := range sessions {
		for {
			h := hazard(s.theirs.hazard.Load())
			if h == 0 || h.isEviction() || s.evictionDepth == maxEvictionDepth || !matches(s, h) {
				break
			}
			// A read is simply repeated, so it is evicted without waiting.
			if h.targetCount() == 0 || l.hca.Now() >= deadline {
				s.evict(h)
				break
			}
			time.Sleep(copyPollInterval)
		}
	}
}

// evict makes the rest of the peer's copy h harmless, unless the copy has just finished.
func (s *session) evict(h hazard) {
	region, eviction := s.link.hca.Region(h.key()), evictedFromQP
	if region == nil || region.Segment == nil {
		return
	}
	if hca.SharedStateOf(region.Segment).Live.Load() == 0 {
		eviction = evictedFromRegion
	}
	if !s.theirs.hazard.CompareAndSwap(uint64(h), uint64(eviction)) || h.targetCount() == 0 {
		return
	}
	s.evictionDepth++
	defer func() { s.evictionDepth-- }()
	s.link.unsharePages(region, s.findTargetPages(h, region))
	if qp := s.link.hca.QP(h.qpn()); qp != nil && qp.Transport != nil && qp.Attr.Path.DLID == s.lid {
		qp.Fail(hw.EventQPAccessError, errors.New("access was revoked while the peer was stopped during a write"))
	}
}

// unsharePages makes pages of region private. It first evicts all peers' reads of region
// and their writes to those pages, which would otherwise use the old shared pages.
func (l *link) unsharePages(region *hca.Region, pages []hca.Extent) {
	for _, extent := range pages {
		region.MarkPrivate(extent)
	}
	overlapsPages := func(other hca.Extent) bool {
		return slices.ContainsFunc(pages, func(extent hca.Extent) bool { return other.Start < extent.End && extent.Start < other.End })
	}
	for direct := range l.hca.DirectLinks() {
		port := direct.(*link)
		port.evictPeers(port.sessions, func(s *session, h hazard) bool {
			return h.key() == region.Key && (h.targetCount() == 0 || slices.ContainsFunc(s.findTargetPages(h, region), overlapsPages))
		})
	}
	for _, extent := range pages {
		if err := region.Unshare(extent); err != nil {
			l.hca.Logger.Error("shm: a stopped peer can still finish its write", "key", region.Key, "error", err)
		}
	}
}

// revokeGrants stops all direct access by the peer, before the session's segment is
// unmapped.
func (s *session) revokeGrants() {
	for qp := range s.link.hca.QPs() {
		if c, ok := qp.Transport.(*conn); ok && c.grantSession == s {
			c.RevokeGrant()
		}
	}
}
