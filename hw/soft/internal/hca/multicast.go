package hca

import (
	"fmt"
	"slices"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
)

// Join implements [hw.QP].
func (q *QP) Join(group hw.GID) error {
	if err := driver.CheckJoin(q.Kind, &q.Attr, group); err != nil || slices.Contains(q.groups, group) {
		return err
	}
	link, ok := q.hca.links[q.Attr.Port-1].(MulticastLink)
	if !ok {
		return fmt.Errorf("%w: port %d has no multicast: use a udp or eth port", hw.ErrInvalid, q.Attr.Port)
	}
	if err := link.Join(q, group); err != nil {
		return fmt.Errorf("join %v: %w", group, err)
	}
	q.groups, q.groupLink = append(q.groups, group), link
	return nil
}

// Leave implements [hw.QP].
func (q *QP) Leave(group hw.GID) error {
	i := slices.Index(q.groups, group)
	if i < 0 {
		return fmt.Errorf("%w: the QP has not joined %v", hw.ErrInvalid, group)
	}
	q.groupLink.Leave(q, group)
	q.groups = slices.Delete(q.groups, i, i+1)
	return nil
}

func (q *QP) leaveAll() {
	for _, group := range q.groups {
		q.groupLink.Leave(q, group)
	}
	q.groups = nil
}
