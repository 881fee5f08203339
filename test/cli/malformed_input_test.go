package cli_test

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// limitResources limits the process to 512 MiB of heap and stacks (RLIMIT_DATA), and
// to 20 s of CPU time.
func (p *process) limitResources() {
	p.t.Helper()
	assert.SetResourceLimit(p.t, p.cmd.Process.Pid, unix.RLIMIT_DATA, 512<<20)
	assert.OK(p.t, unix.Prlimit(p.cmd.Process.Pid, unix.RLIMIT_CPU, &unix.Rlimit{Cur: 20, Max: 20}, nil))
}

// An input is prefix, followed by repeated until the reader closes.
type input struct{ prefix, repeated string }

func (in input) writeTo(w io.WriteCloser) {
	_, err := io.WriteString(w, in.prefix)
	for chunk := bytes.Repeat([]byte(in.repeated), 4096); err == nil && len(chunk) > 0; {
		_, err = w.Write(chunk)
	}
	_ = w.Close() // The reader may have exited.
}

func compressFill[W io.WriteCloser](t *testing.T, newWriter func(io.Writer) W, start []byte, fill byte, sizeMiB int) []byte {
	t.Helper()
	var out bytes.Buffer
	w := newWriter(&out)
	assert.Must(w.Write(start))(t)
	for chunk := bytes.Repeat([]byte{fill}, 1<<20); sizeMiB > 0; sizeMiB-- {
		assert.Must(w.Write(chunk))(t)
	}
	assert.OK(t, w.Close())
	return out.Bytes()
}

func encodeWords(t *testing.T, order binary.ByteOrder, w ...uint32) []byte {
	t.Helper()
	return assert.Must(binary.Append(nil, order, w))(t)
}

// newOversizedHistogram returns a log whose histogram declares five significant digits
// over 62 bits, and decompresses to sizeMiB of counts.
func newOversizedHistogram(t *testing.T, sizeMiB int) string {
	t.Helper()
	header := encodeWords(t, binary.BigEndian, 0x1c849313, uint32(sizeMiB<<20), 0, 5, 0, 1, 1<<30, 0, 0x3ff00000, 0)
	packed := compressFill(t, zlib.NewWriter, header, 2, sizeMiB)
	return "0,1,1," + base64.StdEncoding.EncodeToString(append(encodeWords(t, binary.BigEndian, 0x1c849314, uint32(len(packed))), packed...)) + "\n"
}

func TestMalformedFilesAreRejectedWithinResourceLimits(t *testing.T) {
	t.Chdir(t.TempDir())
	assert.OK(t, unix.Mkfifo("input", 0o600))
	const decode, report, config, huge = "decode input", "report input", "bench --config input", 1<<32 - 64
	var (
		le          = binary.LittleEndian
		randomBytes = string(assert.RandomBytes(1, 4096))
		pcap        = encodeWords(t, le, 0xa1b2c3d4, 4<<16|2, 0, 0, huge, 1)
		pcapng      = encodeWords(t, le, 0x0a0d0d0a, 28, 0x1a2b3c4d, 1, ^uint32(0), ^uint32(0), 28, 1, 20, 1, huge, 20)
		keys        strings.Builder
	)
	for i := 0; keys.Len() < 64<<10-16; i++ {
		fmt.Fprintf(&keys, "%x=1\n", i)
	}
	for _, c := range []struct {
		name, args string
		input
		expectedMessage string
	}{
		{"random bytes", decode, input{"", randomBytes}, "not a pcap"},
		{"random bytes in a pcap", decode, input{string(pcap), randomBytes}, "corrupt"},
		{"random bytes in a pcapng", decode, input{string(pcapng), randomBytes}, "corrupt"},
		{"a pcap record of 4 GiB", decode, input{string(pcap) + string(encodeWords(t, le, 0, 0, huge, huge)), "x"}, "corrupt"},
		{"a pcapng record of 4 GiB", decode, input{string(pcapng) + string(encodeWords(t, le, 6, huge+32, 0, 0, 0, huge, huge)), "x"}, "corrupt"},
		{"an oversized gzipped record", decode, input{string(compressFill(t, gzip.NewWriter, append(pcapng, encodeWords(t, le, 77, huge)...), 0, 20)), ""}, "limit of 16 MiB"},

		{"random bytes in JSON", report, input{"{" + randomBytes, ""}, "damaged JSON"},
		{"unbounded JSON", report, input{`{"results": "`, "xxxxxxxxxxxxxxxx"}, "larger than the limit"},
		{"deep JSON", report, input{`{"results": ` + strings.Repeat("[", 1<<20), ""}, "damaged JSON"},
		{"wide JSON", report, input{`{"format": 1, "results": [` + strings.Repeat("{},", 199_000) + "{}]}", ""}, "result 1: "},
		{"a long string", report, input{`{"format": 1, "results": "` + strings.Repeat("x", 63<<20) + `"}`, ""}, "cannot be this string"},
		{"random bytes in a log", report, input{"#\n", randomBytes}, "line 2"},
		{"an unbounded line", report, input{"#", "x"}, "too long"},
		{"a histogram that inflates", report, input{newOversizedHistogram(t, 6), ""}, "corrupt histogram"},

		{"random bytes as settings", config, input{randomBytes, ""}, "line 1"},
		{"unbounded settings", config, input{"", "#"}, "larger than the limit"},
		{"deep arrays", config, input{"batch = " + strings.Repeat("[", 64<<10-16), ""}, "line 1"},
		{"deep tables", config, input{"batch" + strings.Repeat(".a", 32<<10-16) + " = 1", ""}, "line 1"},
		{"many keys", config, input{keys.String(), ""}, "line 1: unknown key"},
	} {
		t.Run(c.name, func(t *testing.T) {
			p := startCommand(t, c.args)
			p.limitResources() // The command blocks on the FIFO, so the limits apply before it reads.
			c.writeTo(assert.Must(os.OpenFile("input", os.O_WRONLY, 0))(t))
			p.expectExit(2, c.expectedMessage)
			assert.Equal(t, "the message is one short line", strings.Count(p.stderr.String(), "\n") == 1 && len(p.stderr.String()) < 400, true)
		})
	}
}

func startServer(t *testing.T) (server *process, address, serverArgs string) {
	t.Helper()
	server = startCommand(t, "bench --listen 127.0.0.1 -p 0")
	port := server.waitForOutput(&server.stderr, `address=127.0.0.1:(\d+)\n`)
	return server, "127.0.0.1:" + port, " 127.0.0.1 -p " + port
}

func TestServerSurvivesMalformedInputWithinResourceLimits(t *testing.T) {
	server, address, serverArgs := startServer(t)
	server.limitResources()
	var clients sync.WaitGroup
	for range 20 {
		for _, in := range []input{{"", string(assert.RandomBytes(1, 64))}, {"{", "x"}, {`{"params": `, "["}, {"", "{}\n"}} {
			conn := assert.Must(net.Dial("tcp", address))(t)
			clients.Go(func() { in.writeTo(conn) })
		}
	}
	clients.Wait()
	startCommand(t, "bench send-lat -n 10"+serverArgs).expectExit(0, "")
	server.interrupt()
	server.expectExit(0, "")
}

func TestServerSurvivesDescriptorExhaustion(t *testing.T) {
	server, _, serverArgs := startServer(t)
	restoreLimit := assert.SetResourceLimit(t, server.cmd.Process.Pid, unix.RLIMIT_NOFILE, 0)
	client := startCommand(t, "bench send-lat -n 10"+serverArgs)
	server.waitForOutput(&server.stderr, "too many open files")
	restoreLimit()
	client.expectExit(0, "")
}
