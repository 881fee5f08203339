package capture

import (
	"bytes"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// newSampleFrames returns every opcode that tshark knows, in every framing.
func newSampleFrames() (frames []wire.Frame) {
	v1 := newEnvelope(wire.RoCEv1, "fe80::1", "fe80::2")
	envelopes := []wire.Envelope{local, newEnvelope(wire.InfiniBand, "fe80::1", "fe80::2"), v1, ipv4, ipv6}
	for _, e := range []wire.Envelope{v1, ipv4} {
		e.Ethernet.VLAN = wire.VLAN{Tagged: true, Priority: 3, ID: 100}
		envelopes = append(envelopes, e)
	}
	for _, e := range envelopes {
		for op := range wire.CNP {
			if wireutil.KindOf(op) == wireutil.KindUnknown {
				continue
			}
			f := wire.Frame{Envelope: e, Header: wire.Header{
				Opcode: op, Solicited: op&1 != 0, AckRequest: op&2 != 0, Migrated: op&4 != 0,
				PKey: 0x8001, DestQPN: 0x111213, PSN: 0x212223, QKey: 0x31323334, SrcQPN: 0x414243,
				Remote: hw.Remote{Addr: 0x5152535455565758, RKey: 0x61626364}, DMALen: 0x7172, Operand: 81, Compare: 91,
				Syndrome: wireutil.NewRNRNAK(12), MSN: 0xa1a2a3, Original: 0xb1, Imm: 0xc1c2c3c4,
			}}
			if op.Has(wire.Payload) {
				f.Payload = bytes.Repeat([]byte{'.'}, 64+int(op)%4)
			}
			frames = append(frames, f)
		}
	}
	return frames
}

// getExpectedFields returns the values that tshark should print for f, by field name.
func getExpectedFields(t *testing.T, f *wire.Frame) map[string]string {
	t.Helper()
	h, fields := &f.Header, map[string]string{}
	set := func(present bool, prefix string, values map[string]any) {
		for name, v := range values {
			text := fmt.Sprint(v)
			if text = strings.NewReplacer("true", "1", "false", "0").Replace(text); present {
				fields[prefix+name] = text
			} else if _, ok := fields[prefix+name]; !ok {
				fields[prefix+name] = ""
			}
		}
	}
	type values = map[string]any
	g, size := &f.GRH, h.Opcode.PacketSize(len(f.Payload))
	src, dst, end := wire.AddrOf(g.SGID), wire.AddrOf(g.DGID), f.Envelope.Size()+size
	native, v2, imm := f.Framing == wire.InfiniBand, f.Framing == wire.RoCEv2, fmt.Sprintf("%08x", h.Imm)

	set(false, "_ws.", values{"malformed": "", "expert": ""})
	set(true, "", values{"frame.time_epoch": fmt.Sprint(epoch.Unix(), ".", epoch.Nanosecond())})
	set(native, "infiniband.lrh.", values{"vl": f.LRH.VL, "sl": f.LRH.SL, "dlid": f.LRH.DLID, "slid": f.LRH.SLID, "pktlen": end / 4})
	set(!native, "eth.", values{"src": f.Ethernet.Src, "dst": f.Ethernet.Dst})
	set(f.Ethernet.VLAN.Tagged, "vlan.", values{"id": f.Ethernet.VLAN.ID, "priority": f.Ethernet.VLAN.Priority})
	set(f.Global && !v2, "infiniband.grh.", values{
		"tclass": g.TrafficClass, "flowlabel": g.FlowLabel, "paylen": size, "hoplmt": g.HopLimit, "sgid": src, "dgid": dst,
	})
	set(f.IsIPv4(), "ip.", values{
		"dsfield": g.TrafficClass, "id": f.ID, "flags.df": true, "ttl": g.HopLimit, "src": src, "dst": dst, "checksum.status": true,
	})
	set(v2 && !f.IsIPv4(), "ipv6.", values{"tclass": g.TrafficClass, "flow": g.FlowLabel, "hlim": g.HopLimit, "src": src, "dst": dst})
	set(v2, "udp.", values{"srcport": f.UDP.SrcPort, "dstport": wire.UDPPort, "length": wire.UDPSize + size, "checksum.status": true})
	set(true, "infiniband.bth.", values{
		"opcode": uint8(h.Opcode), "se": h.Solicited, "m": h.Migrated, "a": h.AckRequest,
		"padcnt": ibproto.PadLen(len(f.Payload)), "p_key": h.PKey, "destqp": h.DestQPN, "psn": h.PSN,
	})
	set(h.Opcode.Has(wire.DETH), "infiniband.deth.", values{"q_key": h.QKey, "srcqp": h.SrcQPN})
	set(h.Opcode.Has(wire.RETH|wire.AtomicETH), "infiniband.reth.", values{"va": h.Remote.Addr, "r_key": h.Remote.RKey})
	set(h.Opcode.Has(wire.RETH), "infiniband.reth.", values{"dmalen": h.DMALen})
	set(h.Opcode.Has(wire.AtomicETH), "infiniband.atomiceth.", values{"swapdt": h.Operand, "cmpdt": h.Compare})
	set(h.Opcode.Has(wire.AETH), "infiniband.aeth.", values{"syndrome.timer": wireutil.RNRTimerOf(h.Syndrome), "msn": h.MSN})
	set(h.Opcode.Has(wire.AtomicAckETH), "infiniband.atomicacketh.", values{"origremdt": h.Original})
	set(h.Opcode.Has(wire.Imm), "infiniband.", values{"immdt": imm})
	set(h.Opcode.Has(wire.IETH), "infiniband.", values{"ieth": imm})
	set(true, "infiniband.", values{"invariant.crc": be.Uint32(packFrame(t, f)[end-wire.ICRCSize:])})
	return fields
}

func TestTsharkDecodesSameFields(t *testing.T) {
	assert.SkipUnless(t, "tshark", assert.Err(exec.LookPath("tshark")) == nil)
	frames := newSampleFrames()
	names := slices.Sorted(maps.Keys(getExpectedFields(t, &frames[0])))
	args := []string{"-n", "-r", "-", "-T", "fields", "-E", "occurrence=l", "-o", "ip.check_checksum:TRUE", "-o", "udp.check_checksum:TRUE"}
	for _, name := range names {
		args = append(args, "-e", name)
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), "tshark", args...)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(writePcapng(t, frames...)), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("tshark: %v\n%s", err, &stderr)
	}

	lines := strings.Split(strings.TrimSuffix(string(out), "\n"), "\n")
	assert.Equal(t, "frames", len(lines), len(frames))
	for i, line := range lines {
		expected := getExpectedFields(t, &frames[i])
		for j, actual := range strings.Split(line, "\t") {
			if actual = normalizeValue(actual); actual != expected[names[j]] {
				t.Errorf("frame %d, %v %v: %s is %q, expected %q", i+1, frames[i].Framing, frames[i].Header.Opcode, names[j], actual, expected[names[j]])
			}
		}
	}
}

// normalizeValue converts numbers and booleans, whose format varies between tshark
// versions, to decimal.
func normalizeValue(s string) string {
	if n, err := strconv.ParseUint(s, 0, 64); err == nil {
		return strconv.FormatUint(n, 10)
	}
	return strings.NewReplacer("True", "1", "False", "0").Replace(s)
}
