// Package layers_test checks that the module's imports follow its layers.
package layers_test

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const module = "github.com/dpeng/dpeng/"

// layers lists the directories from the top layer down. A package belongs to the longest
// directory that contains it. It may import from that directory, and from lower layers.
var layers = [][]string{
	{"cmd", "examples", "test"},
	{"bench"},
	{"engine"},
	{"actors/cq", "actors/port", "actors/qp"},
	{"hw/soft", "hw/verbs", "hw/mlx4"},
	{"hw/internal/driver"},
	{"hw/internal/format/mlx4", "hw/internal/format/mlx5", "hw/internal/format/mthca"},
	{"hw/internal/format"},
	{"internal/engineapi"},
	{"internal/madtransport"},
	{"hw/mad", "internal/sysfs", "hw/wire/capture"},
	{"hw/internal/wireutil"},
	{"hw/wire"},
	{"hw/internal/checksum", "hw/internal/icrc", "internal/ibproto"},
	{"hw"},
	{"internal"},
	{"ring"},
	{"internal/memutil"},
}

// testSupport may import anything, and only tests may import it.
var testSupport = []string{"internal/testutil", "hw/internal/testutil", "test"}

func isWithin(pkg, directory string) bool { return strings.HasPrefix(pkg+"/", directory+"/") }

func isTestSupport(pkg string) bool {
	return slices.ContainsFunc(testSupport, func(directory string) bool { return isWithin(pkg, directory) })
}

// findLayer returns pkg's directory and layer index, or "" if pkg is in no layer.
func findLayer(pkg string) (directory string, layer int) {
	for i, directories := range layers {
		for _, f := range directories {
			if isWithin(pkg, f) && len(f) > len(directory) {
				directory, layer = f, i
			}
		}
	}
	return directory, layer
}

func mayImport(from, to string) bool {
	if isTestSupport(from) || isTestSupport(to) {
		return isTestSupport(from)
	}
	fromDirectory, fromLayer := findLayer(from)
	toDirectory, toLayer := findLayer(to)
	return fromDirectory == toDirectory || fromLayer < toLayer
}

func TestMayImport(t *testing.T) {
	for pair, expected := range map[[2]string]bool{
		{"engine", "hw/soft"}:                                  true,
		{"hw/soft/internal/shm", "hw"}:                         true,
		{"hw/soft", "hw/soft/internal/shm"}:                    true,
		{"hw/wire", "hw/soft/internal/shm"}:                    false,
		{"hw", "hw/wire"}:                                      false,
		{"hw/internal/format/mlx4", "hw/internal/format/mlx5"}: false,
		{"engine", "internal/testutil/assert"}:                 false,
	} {
		assert.Equal(t, pair[0]+" may import "+pair[1], mayImport(pair[0], pair[1]), expected)
	}
}

// The test parses the files itself, so that no build tag hides an import.
func TestImportsPointDown(t *testing.T) {
	root := os.DirFS("../..")
	assert.OK(t, fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (entry.Name() == "testdata" || name != "." && entry.Name()[0] == '.'):
			return fs.SkipDir
		case path.Ext(name) == ".go" && !strings.HasSuffix(name, "_test.go"):
			checkFile(t, name, assert.Must(fs.ReadFile(root, name))(t))
		}
		return nil
	}))
}

func checkFile(t *testing.T, name string, source []byte) {
	t.Helper()
	pkg := path.Dir(name)
	if directory, _ := findLayer(pkg); directory == "" {
		t.Errorf("%s is in no layer", name)
	}
	for _, spec := range assert.Must(parser.ParseFile(token.NewFileSet(), name, source, parser.ImportsOnly))(t).Imports {
		switch to, isInModule := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), module); {
		case isInModule && !mayImport(pkg, to),
			to == "unsafe" && !strings.HasSuffix(name, "_unsafe.go"),
			to == "C" && !isWithin(pkg, "hw/verbs"):
			t.Errorf("%s may not import %s", name, to)
		}
	}
}

// An application that embeds the engine does not link what only the tools need.
func TestEngineDoesNotImportToolDependencies(t *testing.T) {
	cmd := exec.CommandContext(t.Context(), "go", "list", "-deps", module+"engine/...")
	cmd.Stderr = t.Output()
	dependencies := strings.Fields(string(assert.Must(cmd.Output())(t)))
	assert.Equal(t, "the dependencies include the engine", slices.Contains(dependencies, module+"engine"), true)
	for _, pkg := range dependencies {
		for _, tool := range []string{"github.com/spf13", "github.com/HdrHistogram", "github.com/gopacket"} {
			if isWithin(pkg, tool) {
				t.Errorf("engine depends on %s", pkg)
			}
		}
	}
}
