//go:build release

// Package release_test installs dpeng as a user would: from a git repository, as a Go
// module and as a release archive.
package release_test

import (
	"debug/buildinfo"
	"encoding/json/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const (
	module = "github.com/dpeng/dpeng"
	tag    = "v0.987.0"
)

// A shell runs commands in a directory, with additions to the environment.
type shell struct {
	t   *testing.T
	dir string
	env []string
}

// run returns a command's output, and fails the test if the command fails.
func (s shell) run(name string, args ...string) string {
	s.t.Helper()
	cmd := exec.CommandContext(s.t.Context(), name, args...)
	cmd.Dir, cmd.Env, cmd.Stderr = s.dir, append(os.Environ(), s.env...), s.t.Output()
	out, err := cmd.Output()
	if err != nil {
		s.t.Fatalf("%v: %v\n%s", cmd, err, out)
	}
	return strings.TrimSpace(string(out))
}

func requireTool(t *testing.T, tool string) {
	t.Helper()
	assert.SkipUnless(t, tool, assert.Err(exec.LookPath(tool)) == nil)
}

// publishWorkingTree commits the working tree to a new repository, tags it and returns its URL.
func publishWorkingTree(t *testing.T) string {
	t.Helper()
	requireTool(t, "git")
	repository := t.TempDir()
	shell{t, repository, nil}.run("git", "init", "-q", "--bare")
	tree := shell{t, "../..", []string{"GIT_DIR=" + repository, "GIT_WORK_TREE=.", "GIT_CONFIG_GLOBAL=" + os.DevNull}}
	tree.run("git", "add", "-A")
	tree.run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "Publish")
	tree.run("git", "tag", tag)
	return "file://" + repository
}

func TestREADMEProgramRunsInNewModule(t *testing.T) {
	checkout := shell{t, "../..", nil}
	checkout.run("go", "mod", "download")
	// Dependencies come from this host's module cache. dpeng is downloaded to a temporary one.
	user := shell{t, t.TempDir(), []string{
		"GOPRIVATE=" + module, "GOSUMDB=off", "GOWORK=off", "CGO_ENABLED=0", "GOFLAGS=-trimpath -modcacherw",
		"GOPROXY=file://" + checkout.run("go", "env", "GOMODCACHE") + "/cache/download", "GOMODCACHE=" + t.TempDir(),
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url." + publishWorkingTree(t) + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
		"GIT_ALLOW_PROTOCOL=file",
	}}
	_, program, _ := strings.Cut(string(assert.Must(os.ReadFile("../../README.md"))(t)), "```go\n")
	program, _, _ = strings.Cut(program, "```")
	assert.OK(t, os.WriteFile(filepath.Join(user.dir, "main.go"), []byte(program), 0o600))

	user.run("go", "mod", "init", "example.com/first")
	user.run("go", "get", module+"/engine")
	assert.Equal(t, "the version", user.run("go", "list", "-m", module), module+" "+tag)
	assert.Equal(t, "the output", user.run("go", "run", "."), "hello, RDMA")
}

func TestArchivesContainWorkingBinaryAndLicenses(t *testing.T) {
	clone, dist := t.TempDir(), t.TempDir()
	shell{t, clone, nil}.run("git", "clone", "-q", publishWorkingTree(t), ".")
	shell{t, clone, nil}.run(".ci/release", dist)
	shell{t, dist, nil}.run("sha256sum", "--check", "SHA256SUMS")

	for arch, emulator := range map[string]string{"amd64": "qemu-x86_64", "arm64": "qemu-aarch64"} {
		t.Run(arch, func(t *testing.T) {
			name := "dpeng_" + tag + "_linux_" + arch
			shell{t, dist, nil}.run("tar", "xf", name+".tar.gz")
			unpacked := shell{t, filepath.Join(dist, name), nil}
			checkNotices(unpacked)
			version := "dpeng version " + tag + " linux/" + arch
			if arch != runtime.GOARCH {
				requireTool(t, emulator)
				assert.Equal(t, "the version", unpacked.run(emulator, "./dpeng", "--version"), version)
				return
			}
			assert.Equal(t, "the version", unpacked.run("./dpeng", "--version"), version)
			checkBenchmark(unpacked)
			checkCompletion(unpacked)
		})
	}
}

func checkNotices(unpacked shell) {
	t := unpacked.t
	build := assert.Must(buildinfo.ReadFile(filepath.Join(unpacked.dir, "dpeng")))(t)
	expected := []string{
		build.GoVersion + "/LICENSE",
		"github.com/prometheus/client_golang@*/NOTICE",
		"github.com/golang/freetype@*/licenses/ftl.txt", // Its LICENSE file only refers to this one.
		"codeberg.org/go-fonts/liberation@*/LICENSE-SIL",
	}
	for _, linked := range build.Deps {
		expected = append(expected, linked.Path+"@"+linked.Version+"/LICEN*")
	}
	for _, pattern := range expected {
		if found, _ := filepath.Glob(filepath.Join(unpacked.dir, "third-party", pattern)); found == nil {
			t.Errorf("the archive has no third-party/%s", pattern)
		}
	}
}

func checkBenchmark(unpacked shell) {
	t := unpacked.t
	var report struct{ Results []struct{ Iterations int } }
	assert.OK(t, json.Unmarshal([]byte(unpacked.run("./dpeng", "bench", "-n", "100", "--verify", "--json")), &report,
		json.MatchCaseInsensitiveNames(true)))
	assert.Equal(t, "there are results", len(report.Results) > 0, true)
	for _, result := range report.Results {
		assert.Equal(t, "iterations", result.Iterations, 100)
	}
}

func checkCompletion(unpacked shell) {
	t := unpacked.t
	registration := unpacked.run("bash", "-c", "source completions/dpeng.bash && complete -p dpeng")
	assert.Equal(t, "bash completion is registered", strings.Contains(registration, "__start_dpeng"), true)
	for commandLine, expected := range map[string]string{
		"bench":               "send-lat",
		"bench send-bw -c":    "UD",
		"bench send-bw --api": "direct",
		"soak --format":       "mthca",
		"ping -d":             "shm",
	} {
		// The completion script of every shell calls __complete.
		completions := strings.Fields(unpacked.run("./dpeng", slices.Concat([]string{"__complete"}, strings.Fields(commandLine), []string{""})...))
		if !slices.Contains(completions, expected) {
			t.Errorf("completions of %q are %q, expected them to include %s", commandLine, completions, expected)
		}
	}
}
