package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/bench/soak"
)

// maxSaveInterval limits the write load on a file system that a thousand hosts share.
const maxSaveInterval = 10 * time.Second

// soakFiles are the files that a soak keeps up to date, so that its results survive if
// the process is killed.
type soakFiles struct {
	outputDirectory, logPath string

	resultPath   string
	log          *hlog.Writer
	lastSaveTime time.Time
}

func (f *soakFiles) open(r *soak.Result) (_ *hlog.Writer, err error) {
	if f.outputDirectory != "" {
		err = f.createResultFile(r)
	}
	if f.logPath != "" && err == nil {
		f.log, err = hlog.Create(f.logPath)
	}
	if err != nil {
		return nil, bench.BadInput(err)
	}
	return f.log, nil
}

// createResultFile derives this host's file names in f.outputDirectory, and saves r. It
// fails if either file exists, so that the results of an earlier run are not overwritten.
func (f *soakFiles) createResultFile(r *soak.Result) error {
	host := r.Name
	if r.Peers == nil {
		host = r.Host.Name
	}
	stem := filepath.Join(f.outputDirectory, strings.NewReplacer(":", "_", "[", "", "]", "", "/", "_").Replace(host))
	if err := os.MkdirAll(f.outputDirectory, 0o777); err != nil {
		return err
	}
	for _, name := range []string{stem + ".json", stem + ".hlog"} {
		if _, err := os.Lstat(name); err == nil {
			return fmt.Errorf("%s exists: remove it, or name another directory", name)
		}
	}
	f.resultPath, f.logPath = stem+".json", stem+".hlog"
	return f.save(r)
}

// saveIfDue saves r if the last save is older than maxSaveInterval or half of
// r.Elapsed. An error does not stop the soak: close saves again and reports it.
func (f *soakFiles) saveIfDue(r *soak.Result) {
	if time.Since(f.lastSaveTime)+time.Second/2 >= min(maxSaveInterval, r.Elapsed/2) {
		_ = f.save(r)
	}
}

func (f *soakFiles) save(r *soak.Result) error {
	if f.resultPath == "" || r == nil {
		return nil
	}
	f.lastSaveTime = time.Now()
	var text bytes.Buffer
	if err := printJSON(&text, r); err != nil {
		return err
	}
	return replaceFile(f.resultPath, text.Bytes())
}

func (f *soakFiles) close(r *soak.Result) error {
	err := f.save(r)
	if f.log != nil {
		err = errors.Join(err, f.log.Close())
	}
	return err
}
