package harness

import (
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestDeriveChildDevice(t *testing.T) {
	for parent, expected := range map[string]string{
		"":                      "",
		"shm:fabric":            "shm:fabric",
		"udp":                   "udp",
		"udp::5000":             "udp::0",
		"udp:127.0.0.9":         "udp:127.0.0.9:0",
		"udp:127.0.0.9:5000":    "udp:127.0.0.9:0",
		"udp:::1":               "udp:[::1]:0",
		"udp:[::1]":             "udp:[::1]:0",
		"udp:[fe80::1%lo]:5000": "udp:[fe80::1%lo]:0",
		"shm,udp:lo":            "shm,udp:lo:0",
	} {
		assert.Equal(t, "child device for "+parent, assert.Must(DeriveChildDevice(parent))(t), expected)
	}
	assert.Error(t, assert.Err(DeriveChildDevice("shm,eth:eth0")), ErrInput, "--listen")
}

func TestQPAttrDetectsUnreachablePeerInFourSeconds(t *testing.T) {
	attr := NewQPAttr(hw.Endpoint{}, hw.Endpoint{}, false)
	assert.Equal(t, "total timeout", attr.Timeout*time.Duration(attr.Retries+1), 4*time.Second)
}
