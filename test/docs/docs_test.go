// Package docs_test checks the README and the manual against the code.
package docs_test

import (
	"encoding/json/v2"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const moduleRoot = "../.."

var moduleFiles = os.DirFS(moduleRoot)

func readFile(t *testing.T, name string) string {
	t.Helper()
	return string(assert.Must(fs.ReadFile(moduleFiles, name))(t))
}

// readPages returns the text of each page by its path.
func readPages(t *testing.T) map[string]string {
	t.Helper()
	pages := map[string]string{}
	for _, name := range append(assert.Must(fs.Glob(moduleFiles, "docs/*.md"))(t), "README.md", "CONTRIBUTING.md") {
		pages[name] = readFile(t, name)
	}
	return pages
}

// findAll returns the first group of each match of pattern in text.
func findAll(pattern, text string) (groups []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		groups = append(groups, match[1])
	}
	return groups
}

// Each Go block becomes a package of this module, through an overlay.
func TestGoBlocksCompile(t *testing.T) {
	root, directory := assert.Must(filepath.Abs(moduleRoot))(t), t.TempDir()
	replacements, packages := map[string]string{}, []string(nil)
	for name, text := range readPages(t) {
		for i, source := range findAll("(?s)```go\n(.*?)```", text) {
			block := fmt.Sprintf("%s-block%d", filepath.Base(name), i+1)
			file := filepath.Join(directory, block+".go")
			assert.OK(t, os.WriteFile(file, []byte(source), 0o600))
			replacements[filepath.Join(root, block, "block.go")] = file
			packages = append(packages, "./"+block)
		}
	}
	assert.Equal(t, "the pages have Go blocks", len(packages) > 0, true)
	overlay := filepath.Join(directory, "overlay.json")
	assert.OK(t, os.WriteFile(overlay, assert.Must(json.Marshal(map[string]any{"Replace": replacements}))(t), 0o600))

	// Listing export data compiles the packages without linking them.
	cmd := exec.CommandContext(t.Context(), "go", append([]string{"list", "-export", "-overlay", overlay}, packages...)...)
	cmd.Dir, cmd.Stderr = root, t.Output()
	assert.OK(t, cmd.Run())
}

func TestCitedTestsAndPathsExist(t *testing.T) {
	var testNames []string
	assert.OK(t, fs.WalkDir(moduleFiles, ".", func(name string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(name, "_test.go") {
			testNames = append(testNames, findAll(`(?m)^func ((?:Test|Fuzz)\w+)`, readFile(t, name))...)
		}
		return err
	}))
	for name, text := range readPages(t) {
		for _, testName := range findAll(`\b((?:Test|Fuzz)[A-Z]\w+)`, strings.ReplaceAll(text, "nettest.TestConn", "")) {
			if !slices.Contains(testNames, testName) {
				t.Errorf("%s cites %s, which does not exist", name, testName)
			}
		}
		for _, path := range findAll("`((?:actors|bench|cmd|engine|examples|hw|internal|ring|test)/[\\w/.-]*\\w)`", text) {
			if _, err := fs.Stat(moduleFiles, path); err != nil {
				t.Errorf("%s: %v", name, err)
			}
		}
	}
}

func TestLinksResolve(t *testing.T) {
	pages := readPages(t)
	for name, text := range pages {
		for _, link := range findAll(`\]\(([^): ]+)\)`, text) {
			path, anchor, _ := strings.Cut(link, "#")
			target := name
			if path != "" {
				target = filepath.Join(filepath.Dir(name), path)
			}
			hasAnchor := slices.ContainsFunc(findAll(`(?m)^#+ (.*)`, pages[target]), func(heading string) bool {
				return regexp.MustCompile(`[^\w-]`).ReplaceAllString(strings.ReplaceAll(strings.ToLower(heading), " ", "-"), "") == anchor
			})
			if _, err := fs.Stat(moduleFiles, target); err != nil || anchor != "" && !hasAnchor {
				t.Errorf("%s links to %s, which does not exist", name, link)
			}
		}
	}
}

// The linter does not read Markdown, so this test applies its list of words to the pages.
func TestPagesUseStandardVocabulary(t *testing.T) {
	words := findAll(`typo: (\w+)`, readFile(t, ".golangci.yml"))
	assert.Equal(t, "the linter lists words", len(words) > 0, true)
	for name, text := range readPages(t) {
		prose := regexp.MustCompile("`[^`\n]+`").ReplaceAllString(text, "") // Released flags and keys keep their names.
		for _, word := range findAll(`(?i)\b(`+strings.Join(words, "|")+`)\b`, prose) {
			t.Errorf("%s uses %q: see misspell's extra-words in .golangci.yml for the technical term", name, word)
		}
	}
}
