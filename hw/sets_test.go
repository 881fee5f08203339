package hw_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/dpeng/dpeng/hw"
)

// listMembers formats the values from 0 to last that satisfy in.
func listMembers[T ~uint8 | ~int](last T, in func(T) bool) string {
	var set []T
	for v := T(0); v <= last; v++ {
		if in(v) {
			set = append(set, v)
		}
	}
	return fmt.Sprint(set)
}

func TestEnumPredicates(t *testing.T) {
	const op, event = hw.OpRecvWriteImm, hw.EventPortChanged + 1
	for _, tc := range []struct{ name, actual, expected string }{
		{"IsSend", listMembers(op, hw.Opcode.IsSend), "[send send-imm send-invalidate]"},
		{"IsAtomic", listMembers(op, hw.Opcode.IsAtomic), "[compare-swap fetch-add]"},
		{"IsReadOrAtomic", listMembers(op, hw.Opcode.IsReadOrAtomic), "[read compare-swap fetch-add]"},
		{"IsRecv", listMembers(op, hw.Opcode.IsRecv), "[recv recv-write-imm]"},
		{"RC", listMembers(op, hw.RC.Supports), "[send send-imm send-invalidate write write-imm read compare-swap fetch-add]"},
		{"UC", listMembers(op, hw.UC.Supports), "[send send-imm write write-imm]"},
		{"UD", listMembers(op, hw.UD.Supports), "[send send-imm]"},
		{"OfQP", listMembers(event, hw.EventKind.OfQP), "[QP fatal QP request error QP access error QP established QP drained QP last WQE]"},
		{"OfPort", listMembers(event, hw.EventKind.OfPort), "[port active port down port changed]"},
		{"MTU", listMembers(1<<14, hw.MTU.Valid), "[256 512 1024 2048 4096]"},
	} {
		if tc.actual != tc.expected {
			t.Errorf("%s: actual %s, expected %s", tc.name, tc.actual, tc.expected)
		}
	}
}

func TestCompletion(t *testing.T) {
	for _, tc := range []struct {
		c           hw.Completion
		csumOK, grh bool
		err         error
	}{
		{c: hw.Completion{}},
		{c: hw.Completion{Flags: hw.IPCsumOK}},
		{c: hw.Completion{Flags: hw.L4CsumOK | hw.HasGRH}, grh: true},
		{c: hw.Completion{Flags: hw.IPCsumOK | hw.L4CsumOK}, csumOK: true},
		{c: hw.Completion{Status: hw.Flushed}, err: hw.Flushed},
	} {
		if c := tc.c; c.CsumOK() != tc.csumOK || c.GRH() != tc.grh || !errors.Is(c.Err(), tc.err) {
			t.Errorf("%+v: actual CsumOK %t, GRH %t and error %v", tc, c.CsumOK(), c.GRH(), c.Err())
		}
	}
}

func TestDefaultsFillOnlyZeroFields(t *testing.T) {
	size := hw.QPSize{SendDepth: 128, RecvDepth: 7, SendSGEs: 4, RecvSGEs: 1, Inline: 64}
	if actual := (hw.QPSize{RecvDepth: 7}).WithDefaults(); actual != size {
		t.Errorf("actual %+v, expected %+v", actual, size)
	}
	srq := hw.SRQConfig{Depth: 1024, SGEs: 3}
	if actual := (hw.SRQConfig{SGEs: 3}).WithDefaults(); actual != srq {
		t.Errorf("actual %+v, expected %+v", actual, srq)
	}
}
