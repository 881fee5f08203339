package hw_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/hw"
)

// Checking the last name of each list detects a list that is offset from its constants.
func TestEnumStrings(t *testing.T) {
	for _, tc := range []struct {
		value    fmt.Stringer
		expected string
	}{
		{hw.OpSend, "send"},
		{hw.OpRecvWriteImm, "recv-write-imm"},
		{hw.OpRecvWriteImm + 1, "hw.Opcode(10)"},
		{hw.StateError, "ERROR"},
		{hw.UD, "UD"},
		{hw.EventPortChanged, "port changed"},
		{hw.PortActive, "active"},
		{hw.PortState(0), "hw.PortState(0)"},
		{hw.Ethernet, "Ethernet"},
		{hw.Caps(0), "none"},
		{hw.CapUC | hw.CapSQD, "uc,sqd"},
		{hw.LocalWrite | hw.RemoteInvalidate, "local-write,remote-invalidate"},
		{hw.GID{0: 0xfe, 1: 0x80, 15: 1}, "fe80::1"},
	} {
		if actual := tc.value.String(); actual != tc.expected {
			t.Errorf("%#v is named %q, expected %q", tc.value, actual, tc.expected)
		}
	}
}

func TestStatusErrorStartsWithName(t *testing.T) {
	for status, expected := range map[hw.Status]string{
		hw.Success:           "success",
		hw.Flushed:           "flushed",
		hw.RemoteAccessError: "remote access error",
		hw.RNRRetryExceeded:  "RNR retries exhausted",
		hw.GeneralError:      "general error",
		hw.GeneralError + 1:  "hw.Status(15)",
	} {
		if actual, _, _ := strings.Cut(status.Error(), ":"); actual != expected {
			t.Errorf("status %d is named %q, expected %q", status, actual, expected)
		}
	}
}
