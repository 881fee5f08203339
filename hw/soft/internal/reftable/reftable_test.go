package reftable

import (
	"errors"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestEntryIsRemovedWithLastReference(t *testing.T) {
	var calls []int
	table := Table[int]{Size: 4, Close: func(v int) { calls = append(calls, -v) }, Open: func(v int) error {
		calls = append(calls, v)
		return nil
	}}
	for range 2 {
		assert.Equal(t, "index", assert.Must(table.Add(7))(t), 0)
	}
	assert.OK(t, table.SetOwned(7))
	for range 2 {
		assert.OK(t, table.Remove(7))
	}
	assert.Error(t, table.Remove(7), hw.ErrInvalid, "7 was not registered")
	assert.Equal(t, "index while owned", table.Index(7), 0)
	assert.OK(t, table.SetOwned())
	assert.Equal(t, "index afterwards", table.Index(7), -1)
	assert.Equal(t, "calls of the hooks", calls, []int{7, -7})
}

func TestFullOnlyWithNoFreeSlot(t *testing.T) {
	table := Table[int]{Name: "number", Size: 3}
	assert.OK(t, table.SetOwned(1))
	assert.Must(table.Add(2))(t)
	assert.Must(table.Add(3))(t)
	assert.Error(t, assert.Err(table.Add(4)), hw.ErrLimit, "number 4: the table is full")
	assert.Equal(t, "index of an existing value", assert.Must(table.Add(3))(t), 2)
	assert.OK(t, table.Remove(2))
	assert.Equal(t, "a free slot is not a zero entry", table.Index(0), -1)
	assert.Equal(t, "index in the gap", assert.Must(table.Add(4))(t), 1)
}

func TestIndexesAreStable(t *testing.T) {
	table := Table[int]{Size: 4}
	for _, step := range []struct{ owned, expected []int }{
		{[]int{1, 2, 3}, []int{1, 2, 3}},
		{[]int{3, 1}, []int{1, 0, 3}},
		{[]int{5, 3, 4, 6}, []int{5, 4, 3, 6}},
		{[]int{4}, []int{0, 4, 0, 0}},
	} {
		assert.OK(t, table.SetOwned(step.owned...))
		assert.Equal(t, "values", table.Values(), step.expected)
	}
	assert.OK(t, table.MoveToFront(4))
	assert.OK(t, table.MoveToFront(9))
	assert.Equal(t, "values after promotion", table.Values(), []int{4, 0, 0, 0})
}

func TestRejectedEntryUsesNoSlot(t *testing.T) {
	odd := errors.New("odd")
	table := Table[int]{Size: 2, Open: func(v int) error { return []error{nil, odd}[v%2] }}
	assert.Error(t, assert.Err(table.Add(1)), odd, "")
	assert.Error(t, table.SetOwned(2, 3, 4), odd, "")
	assert.Equal(t, "values", table.Values(), []int{2, 4})
}

func TestCommitSeesEachChangeOfTheValues(t *testing.T) {
	var commits [][]int
	table := Table[int]{Size: 4, Commit: func(values []int) error {
		commits = append(commits, values)
		return nil
	}}
	assert.OK(t, table.SetOwned(1))
	assert.Must(table.Add(2))(t)
	assert.Must(table.Add(2))(t)
	assert.OK(t, errors.Join(table.MoveToFront(2), table.MoveToFront(2), table.Remove(2), table.Remove(2), table.SetOwned()))
	assert.Equal(t, "commits", commits, [][]int{{1}, {1, 2}, {2, 1}, {0, 1}, {0, 0}})
}

func TestFailedCommitUndoesTheChange(t *testing.T) {
	var commitErr error
	var closed []int
	table := Table[int]{Name: "number", Size: 4, Commit: func([]int) error { return commitErr }, Close: func(v int) { closed = append(closed, v) }}
	assert.OK(t, table.SetOwned(1))
	assert.Must(table.Add(2))(t)

	commitErr = errors.New("rejected")
	for _, err := range []error{assert.Err(table.Add(3)), table.SetOwned(1, 4), table.Remove(2), table.SetOwned(), table.MoveToFront(2)} {
		assert.Error(t, err, commitErr, "update the number table")
	}
	assert.Equal(t, "values", table.Values(), []int{1, 2})
	assert.Equal(t, "closed: only values that were never inserted", closed, []int{3, 4})

	commitErr = nil
	assert.OK(t, errors.Join(table.Remove(2), table.SetOwned()))
	assert.Equal(t, "values after the last release", table.Values(), []int{0, 0})
}

func TestReturningValuesRegainTheirIndexes(t *testing.T) {
	table := Table[int]{Size: 4, Class: func(v int) int { return v / 10 }}
	for _, step := range []struct{ owned, expected []int }{
		{[]int{11, 12, 21}, []int{11, 12, 21}},
		{nil, []int{0, 0, 0}},
		{[]int{22, 12, 31, 11}, []int{11, 12, 22, 31}},
		{[]int{11, 22, 31, 41}, []int{11, 41, 22, 31}},
	} {
		assert.OK(t, table.SetOwned(step.owned...))
		assert.Equal(t, "values", table.Values(), step.expected)
	}
}
