package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/bench"
)

// An outputFlag names the file that a command writes when it finishes.
type outputFlag struct{ name string }

func (o *outputFlag) defineFlags(f *pflag.FlagSet, name string) {
	f.StringVarP(&o.name, "output", "o", name, "`FILE` to write; an existing file is replaced only if this flag names it")
}

// checkWritable is called before the command runs. It fails if the file is not writable,
// is one of inputs, or exists and was not named with --output.
func (o *outputFlag) checkWritable(f *pflag.FlagSet, inputs ...string) error {
	info, err := os.Stat(o.name)
	switch {
	case errors.Is(err, fs.ErrNotExist) && o.name != "":
		err = unix.Access(filepath.Dir(o.name), unix.W_OK)
	case err != nil:
	case info.IsDir():
		err = unix.EISDIR
	case !f.Changed("output"):
		err = errors.New("it exists: name it with -o to replace it, or name another")
	default:
		if err = unix.Access(o.name, unix.W_OK); err == nil && info.Mode().IsRegular() {
			err = unix.Access(filepath.Dir(resolveSymlinks(o.name)), unix.W_OK)
		}
		for _, name := range inputs {
			if input, _ := os.Stat(name); os.SameFile(info, input) {
				err = errors.New("it is one of the inputs")
			}
		}
	}
	if err != nil {
		return bench.BadInput(fmt.Errorf("cannot write %s: %w", o.name, err))
	}
	return nil
}

func (o *outputFlag) write(cmd *cobra.Command, content []byte) error {
	if err := replaceFile(o.name, content); err != nil {
		return err
	}
	fmt.Fprintln(cmd.ErrOrStderr(), "wrote", o.name)
	return nil
}

// replaceFile replaces a regular file atomically: a reader never sees partial content,
// and a failed write leaves the old file intact.
func replaceFile(name string, content []byte) error {
	if info, err := os.Stat(name); err == nil && !info.Mode().IsRegular() { // a FIFO or a device file
		return os.WriteFile(name, content, 0)
	}
	file := resolveSymlinks(name)
	if err := renameio.WriteFile(file, content, 0o666, renameio.WithTempDir(filepath.Dir(file))); err != nil {
		return fmt.Errorf("cannot write %s: %w", name, err)
	}
	return nil
}

// resolveSymlinks returns name with symbolic links resolved, or unchanged if it does not exist.
func resolveSymlinks(name string) string {
	file, _ := filepath.EvalSymlinks(name)
	return cmp.Or(file, name)
}
