package formattest

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// A Reference holds the expected bytes of ring entries, doorbell records and doorbell values, by name.
type Reference map[string][]byte

// LoadVectors parses the calling package's testdata/vectors.txt. An entry is a name at the
// start of a line, followed by hexadecimal bytes on that line and on indented lines. @N is
// the address of byte N of the test buffer, and N..M is its bytes N to M-1. # starts a
// comment.
func LoadVectors(tb testing.TB) Reference {
	tb.Helper()
	return parseReference(tb, assert.Must(os.ReadFile("testdata/vectors.txt"))(tb))
}

func parseReference(tb testing.TB, text []byte) Reference {
	tb.Helper()
	ref, name := Reference{}, ""
	number := func(digits string) int { return assert.Must(strconv.Atoi(digits))(tb) }
	for line := range strings.Lines(string(text)) {
		line, _, _ = strings.Cut(line, "#")
		for i, word := range strings.Fields(line) {
			switch from, to, isRange := strings.Cut(word, ".."); {
			case i == 0 && line[0] == word[0]:
				name = word
				assert.Equal(tb, "an earlier "+name, ref[name], nil)
			case word[0] == '@':
				ref[name] = binary.BigEndian.AppendUint64(ref[name], memutil.Addr(memory[number(word[1:]):]))
			case isRange:
				ref[name] = append(ref[name], memory[number(from):number(to)]...)
			default:
				ref[name] = append(ref[name], assert.Must(hex.DecodeString(word))(tb)...)
			}
		}
	}
	return ref
}

// CompileReference builds the calling package's testdata/reference.c against the rdma-core
// header. The returned function runs the program, with every send WQE at counter.
func CompileReference(t *testing.T, header string) func(counter uint16) Reference {
	t.Helper()
	assert.SkipUnless(t, "gcc and <"+header+">", exec.Command("gcc", "-E", "-include", header, "-xc", os.DevNull).Run() == nil)
	program := filepath.Join(t.TempDir(), "reference")
	gcc := exec.Command("gcc", "-Wall", "-I../../testutil/formattest/testdata", "-o", program, "testdata/reference.c")
	if out, err := gcc.CombinedOutput(); err != nil {
		t.Fatalf("gcc: %v\n%s", err, out)
	}
	return func(counter uint16) Reference {
		return parseReference(t, assert.Must(exec.Command(program, fmt.Sprint(memutil.Addr(memory[:])), fmt.Sprint(counter)).Output())(t))
	}
}

// Expect fails the test unless actual starts with ref[name].
func (ref Reference) Expect(tb testing.TB, name string, actual []byte) {
	tb.Helper()
	if expected := ref[name]; len(expected) == 0 || !bytes.HasPrefix(actual, expected) {
		tb.Fatalf("%s:\n  actual %x\nexpected %x", name, actual[:min(len(actual), len(expected))], expected)
	}
}
