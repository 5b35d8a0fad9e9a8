package conformance

import (
	"encoding/xml"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// A Report is the results of a run.
type Report struct {
	Program  string   `json:"program"`
	Thorough bool     `json:"thorough"`
	Seconds  float64  `json:"seconds"` // less than the checks' sum, since some run side by side
	Checks   []Result `json:"checks"`
}

// Count returns how many checks ended with status.
func (r Report) Count(status Status) (n int) {
	for _, c := range r.Checks {
		if c.Status == status {
			n++
		}
	}
	return n
}

// Explain says of a failure which rule broke, what was seen, and how to see it again.
func (r Result) Explain() string {
	return fmt.Sprintf("rule:  %s\nseen:  %s\nagain: %s", r.Rule, r.Detail, r.Again)
}

// The table is written a row at a time, as the checks end.
const (
	rowFormat = "%-18s  %-10s  %6s  %s"
	// TableHead stands above the rows.
	TableHead = "CHECK               STATUS        TIME  DETAIL"
)

// Row returns the result's lines of the table.
func (r Result) Row() string {
	status, detail := string(r.Status), r.Detail
	if r.Status == Fail {
		status, detail = "FAIL", ""
	} else if r.Waived {
		status, detail = "WAIVED", r.Rule
	} else if r.Incomplete {
		status = "INCOMPLETE"
	}
	row := strings.TrimSpace(fmt.Sprintf(rowFormat, r.Name, status, fmt.Sprintf("%.2fs", r.Seconds), detail))
	if r.Status == Fail {
		row += strings.ReplaceAll("\n"+r.Explain(), "\n", "\n    ")
	}
	return row
}

// Summary returns the lines that end the table.
func (r Report) Summary() string {
	var waived, incomplete []string
	for _, c := range r.Checks {
		if c.Waived {
			waived = append(waived, c.Name)
		} else if c.Incomplete {
			incomplete = append(incomplete, c.Name)
		}
	}
	text := fmt.Sprintf("%d passed, %d failed, %d incomplete, %d skipped in %.1fs",
		r.Count(Pass), r.Count(Fail), len(incomplete), r.Count(Skip)-len(waived)-len(incomplete), r.Seconds)
	if len(incomplete) > 0 {
		text += "\nIncomplete, and so not known to hold: " + strings.Join(incomplete, ", ") +
			". Run those with --thorough, which gives them more time, or on an idle machine."
	}
	if len(waived) > 0 {
		text += "\nWaived, and so not known to hold: " + strings.Join(waived, ", ")
	}
	if !r.Thorough {
		text += "\nBefore a release, run with --thorough too: it waits and repeats for some minutes."
	}
	return text
}

type junitFile struct {
	XMLName xml.Name   `xml:"testsuites"`
	Suite   junitSuite `xml:"testsuite"`
}

type junitSuite struct {
	Name     string      `xml:"name,attr"`
	Tests    int         `xml:"tests,attr"`
	Failures int         `xml:"failures,attr"`
	Errors   int         `xml:"errors,attr"`
	Skipped  int         `xml:"skipped,attr"`
	Time     string      `xml:"time,attr"`
	Cases    []junitCase `xml:"testcase"`
}

type junitCase struct {
	Name    string     `xml:"name,attr"`
	Class   string     `xml:"classname,attr"`
	Time    string     `xml:"time,attr"`
	Failure *junitNote `xml:"failure"`
	Skipped *junitNote `xml:"skipped"`
	Output  string     `xml:"system-out,omitempty"`
}

type junitNote struct {
	Message string `xml:"message,attr"`
	Text    string `xml:",chardata"`
}

// WriteJUnit writes the report as JUnit XML.
func (r Report) WriteJUnit(w io.Writer) error {
	suite := junitSuite{
		Name: r.Program, Tests: len(r.Checks), Failures: r.Count(Fail), Skipped: r.Count(Skip),
		Time: fmt.Sprintf("%.3f", r.Seconds),
	}
	for _, c := range r.Checks {
		one := junitCase{Name: c.Name, Class: "kvhaul.conform", Time: fmt.Sprintf("%.3f", c.Seconds)}
		switch c.Status {
		case Fail:
			one.Failure = &junitNote{Message: c.Detail, Text: c.Explain()}
		case Skip:
			one.Skipped = &junitNote{Message: c.Detail}
		case Pass:
			one.Output = c.Detail
		}
		suite.Cases = append(suite.Cases, one)
	}
	text, err := xml.MarshalIndent(junitFile{Suite: suite}, "", "  ")
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(w, "%s%s\n", xml.Header, text)
	return err
}

// command returns the shell command that runs one check with this config.
func (c Config) command(check string) string {
	words := []string{"kvhaul", "conform", c.Path}
	for _, key := range slices.Sorted(maps.Keys(c.Options)) {
		words = append(words, "--option", key+"="+c.Options[key])
	}
	for _, key := range slices.Sorted(maps.Keys(c.Env)) {
		words = append(words, "--env", key+"="+c.Env[key])
	}
	if c.Timeout != DefaultTimeout {
		words = append(words, "--timeout", c.Timeout.String())
	}
	if c.Thorough {
		words = append(words, "--thorough")
	}
	words = append(words, "--run", check, "--verbose")
	for i, word := range words {
		if !plainWord.MatchString(word) {
			words[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(words, " ")
}

var plainWord = regexp.MustCompile(`^[\w./=:,@+-]+$`)
