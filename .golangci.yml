version: "2"

run:
  build-tags: [lab] # .ci/run adds race and verbs in a second pass.

linters:
  default: standard
  enable:
    - asasalint
    - bidichk
    - copyloopvar
    - durationcheck
    - errchkjson
    - errorlint
    - exptostd
    - forbidigo
    - gocheckcompilerdirectives
    - gocritic
    - godot
    - intrange
    - makezero
    - mirror
    - misspell
    - modernize
    - nilnesserr
    - nolintlint
    - nosprintfhostport
    - predeclared
    - reassign
    - revive
    - sloglint
    - unconvert
    - unparam
    - usetesting
    - wastedassign
  settings:
    errcheck:
      exclude-functions: # Output goes through writers whose Flush reports, or is a last resort.
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
        - (*github.com/dpeng/dpeng/engine/pool.Pool).Put # It fails only for a buffer that is not on loan.
    forbidigo: # The words of misspell's list, as parts of identifiers.
      exclude-godoc-examples: false
      forbid:
        - pattern: '((^|\.)(patiences?|couriers?|relents?|nudges?|rouses?|rebuffs?|rebuffeds?|lones?|owings?|befalls?|vigils?|volleys?|auditions?|rivals?|wants?|wanteds?|folders?|naps?|blames?|crowds?|crowdeds?|lanes?|ledgers?|knobs?|judges?|latchs?|landss?|landeds?|bells?|hires?|greets?)|(Patiences?|Couriers?|Relents?|Nudges?|Rouses?|Rebuffs?|Rebuffeds?|Lones?|Owings?|Befalls?|Vigils?|Volleys?|Auditions?|Rivals?|Wants?|Wanteds?|Folders?|Naps?|Blames?|Crowds?|Crowdeds?|Lanes?|Ledgers?|Knobs?|Judges?|Latchs?|Landss?|Landeds?|Bells?|Hires?|Greets?))([A-Z0-9_.]|$)'
          msg: use the technical term; see CONTRIBUTING.md
    govet:
      enable: [deepequalerrors, nilness, reflectvaluecompare, sortslice, unusedwrite]
    misspell:
      extra-words: # Everyday words and metaphors, each with the usual technical term.
        - {typo: patience, correction: timeout}
        - {typo: courier, correction: copier}
        - {typo: relent, correction: reset}
        - {typo: nudge, correction: wake}
        - {typo: nudges, correction: wakes}
        - {typo: rouse, correction: wake}
        - {typo: rouses, correction: wakes}
        - {typo: rebuff, correction: reject}
        - {typo: rebuffed, correction: rejected}
        - {typo: lone, correction: single}
        - {typo: owing, correction: pending}
        - {typo: befall, correction: affect}
        - {typo: befalls, correction: affects}
        - {typo: vigil, correction: wait}
        - {typo: volley, correction: ping}
        - {typo: audition, correction: select}
        - {typo: rival, correction: baseline}
        - {typo: rivals, correction: baselines}
        - {typo: want, correction: expected}
        - {typo: wants, correction: needs}
        - {typo: wanted, correction: expected}
        - {typo: folder, correction: directory}
        - {typo: folders, correction: directories}
        - {typo: nap, correction: sleep}
        - {typo: naps, correction: sleeps}
        - {typo: blame, correction: attribute}
        - {typo: crowd, correction: contention}
        - {typo: crowded, correction: contended}
        - {typo: lane, correction: connection}
        - {typo: lanes, correction: connections}
        - {typo: ledger, correction: tracker}
        - {typo: knob, correction: parameter}
        - {typo: knobs, correction: parameters}
        - {typo: judge, correction: evaluator}
        - {typo: latch, correction: spinlock}
        - {typo: lands, correction: arrives}
        - {typo: landed, correction: arrived}
        - {typo: bell, correction: doorbell}
        - {typo: bells, correction: doorbells}
        - {typo: hire, correction: start}
        - {typo: greet, correction: handshake}
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      enable-default-rules: true
      rules:
        - name: duplicated-imports
        - name: redundant-import-alias
        - name: time-equal
        - name: unconditional-recursion
        - name: useless-break
        - name: var-naming
          arguments: [[QPS]] # QPs are queue pairs here.
        - name: waitgroup-by-value
    staticcheck:
      checks: [all, -ST1003] # revive's var-naming covers ST1003.
  exclusions:
    rules:
      - path: hw/verbs/internal/ibv/ # cgo itself writes "0 == 0" into calls that pass a pointer.
        text: dupSubExpr
      - path: examples/hello/ # The README shows it, and defers Close as a first program would.
        text: e.Close

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/dpeng/dpeng]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
