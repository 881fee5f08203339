package capture

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestSoftRoCECaptures(t *testing.T) { checkVectors(t, "testdata/soft-roce/*.pcap") }

func TestExternalCaptures(t *testing.T) {
	dir := os.Getenv("DPENG_VECTORS")
	if dir == "" {
		t.Skip("set DPENG_VECTORS to a directory with third-party captures in public/*.pcap and soft-roce/*.pcap")
	}
	for _, source := range []string{"public", "soft-roce"} {
		checkVectors(t, filepath.Join(dir, source, "*.pcap"))
	}
}

// checkVectors checks that every frame has correct CRCs and serializes back to the same bytes.
func checkVectors(t *testing.T, pattern string) {
	t.Helper()
	names, _ := filepath.Glob(pattern)
	assert.Equal(t, "some files match "+pattern, len(names) > 0, true)
	for _, name := range names {
		t.Run(filepath.Base(name), func(t *testing.T) {
			data := readFile(t, name)
			n := repackAll(t, data)
			_, summary, err := readAll(data)
			assert.OK(t, err)
			assert.Equal(t, "summary", summary, Summary{Frames: n, Packets: n, Good: n})
		})
	}
}

func repackAll(t *testing.T, data []byte) (n int) {
	t.Helper()
	file, err := openFile(bytes.NewReader(data))
	assert.OK(t, err)
	for ; ; n++ {
		rec, err := file.readRecord()
		if errors.Is(err, io.EOF) {
			return n
		}
		assert.OK(t, err)
		link, b := hw.Ethernet, rec.data
		if rec.linkType == linkTypeERF {
			link = hw.InfiniBand
			_, b = parseERF(b)
		}
		var f wire.Frame
		crcs, err := f.Parse(link, b)
		assert.OK(t, err)
		if packed := packFrame(t, &f); !crcs.OK() || !bytes.Equal(packed, b) {
			t.Fatalf("frame %d: %+v\n  actual %x\nexpected %x", n+1, crcs, packed, b)
		}
	}
}
