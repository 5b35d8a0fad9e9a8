package cli

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kvhaul/kvhaul/internal/plugin/launch"
	"github.com/kvhaul/kvhaul/internal/tools/bench"
)

type benchFlags struct {
	bench.Options
	program                    programFlags
	transports, options, env   []string
	model, trace, arena        string
	tokens, requests           int
	serve, secretFile, profile string
	child, asJSON              bool
}

func (f *benchFlags) define(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringSliceVar(&f.transports, "transport", nil, "the `names` of the transports to measure (default shm, tcp and, if it starts, nixl)")
	f.program.define(cmd)
	flags.StringVar(&f.model, "model", "llama-3.1-8b", "the `preset` whose cache is moved: "+strings.Join(bench.ModelNames(), ", "))
	flags.IntVar(&f.TP, "tp", 1, "move one rank's share of a model with this tensor-parallel `size`")
	flags.IntVar(&f.tokens, "tokens", 4096, "tokens in each request")
	flags.IntVar(&f.requests, "requests", 0, "how many requests to time (default 20, or 200 of a trace)")
	flags.StringVar(&f.trace, "trace", "", "replay a `file` in Mooncake's format, skipping prefixes already seen")
	flags.IntVar(&f.Concurrency, "concurrency", 0, "requests at a time (default one for each peer)")
	flags.IntVar(&f.Peers, "peers", 1, "producers to pull from")
	f.defineSide(flags, "producer", &f.Producer)
	f.defineSide(flags, "consumer", &f.Consumer)
	flags.BoolVar(&f.Checksum, "checksum", false, "have the hosts compare checksums")
	flags.BoolVar(&f.SmallPulls, "small-pulls", false, "also time one-block pulls that run beside the requests")
	flags.IntVar(&f.Restarts, "restarts", 0, "afterwards, kill the plugins this many `times` and time the first pull")
	flags.StringVar(&f.arena, "arena", "", "each side's memory, as a `size` such as 4GiB; larger requests go in parts (default 1GiB to 2GiB)")
	flags.StringVar(&f.Limit, "limit", "", "the `kind` of limit to measure, copy or tcp (default by the transport)")
	flags.StringArrayVar(&f.options, "option", nil, "give plugins the option `[TRANSPORT:]K=V`; may be repeated")
	flags.StringArrayVar(&f.env, "env", nil, "set `[TRANSPORT:]K=V` in plugins' environment; may be repeated")
	flags.StringVar(&f.profile, "profile", "", "write CPU profiles of the hosts and plugins into this `folder`")
	flags.StringVar(&f.serve, "serve", "", "be the producer's half, on this `host:port`")
	flags.StringVar(&f.Connect, "connect", "", "be the consumer's half, for the producer at this `host:port`")
	flags.StringVar(&f.secretFile, "secret-file", "", "the `file` with the secret that the halves share (default $KVHAUL_SECRET)")
	jsonFlag(cmd, &f.asJSON)
	flags.BoolVar(&f.child, "child", false, "be the producer's half for the parent process")
	flags.Lookup("child").Hidden = true
	cmd.MarkFlagsMutuallyExclusive("tokens", "trace")
}

func (*benchFlags) defineSide(flags *pflag.FlagSet, name string, side *bench.Side) {
	flags.IntVar(&side.TP, name+"-tp", 1, "the "+name+"'s tensor-parallel `size`; all its ranks run")
	flags.IntVar(&side.BlockSize, name+"-block-size", 16, "`tokens` in one of the "+name+"'s blocks")
	flags.StringSliceVar(&side.Order, name+"-order", []string{"layer", "kv", "block", "token", "head"}, "the "+name+"'s `axes`, outermost first")
}

// local returns the settings that each side takes from its own command line.
func (f *benchFlags) local(cmd *cobra.Command) (l bench.Local, err error) {
	if f.serve != "" {
		cmd.Flags().Visit(func(flag *pflag.Flag) {
			if !slices.Contains([]string{"serve", "path", "start-timeout", "option", "env", "profile", "secret-file"}, flag.Name) {
				err = fmt.Errorf("--%s belongs to the half that has --connect, not to the one with --serve", flag.Name)
			}
		})
		if err != nil {
			return l, err
		}
	}
	l = bench.Local{Path: f.program.path, Start: f.program.start, Secret: os.Getenv(launch.SecretVariable), Log: cmd.ErrOrStderr()}
	if err := f.program.checkStart(cmd); err != nil {
		return l, err
	}
	if f.secretFile != "" {
		text, err := os.ReadFile(f.secretFile)
		if err != nil {
			return l, fmt.Errorf("--secret-file: %w", err)
		}
		l.Secret = string(text)
	}
	l.Secret = strings.TrimSpace(strings.TrimPrefix(l.Secret, "\ufeff"))
	if n := len(l.Secret); n < 16 && (n > 0 || f.secretFile != "") {
		return l, fmt.Errorf("the secret has %d bytes, and the least is 16: make one with `openssl rand -hex 32`", n)
	}
	if f.profile != "" {
		if l.Profile, err = filepath.Abs(f.profile); err != nil {
			return l, err
		}
	}
	if l.PluginOptions, err = benchSettings("--option", f.options); err != nil {
		return l, err
	}
	l.PluginEnv, err = benchSettings("--env", f.env)
	return l, err
}

var benchSetting = regexp.MustCompile(`(?s)^(?:([^:=]+):)?([^:=]+)=(.*)$`)

func benchSettings(flag string, given []string) (settings []bench.Setting, err error) {
	for _, text := range given {
		m := benchSetting.FindStringSubmatch(text)
		if m == nil {
			return nil, fmt.Errorf("%s %s: give it as K=V, or as TRANSPORT:K=V for one transport", flag, text)
		}
		settings = append(settings, bench.Setting{Transport: strings.ToLower(m[1]), Key: m[2], Value: m[3]})
	}
	return settings, nil
}

// run returns the run that the flags describe.
func (f *benchFlags) run(cmd *cobra.Command, local bench.Local) (o bench.Options, w bench.Workload, err error) {
	o = f.Options
	o.Local, o.Concurrency = local, cmp.Or(o.Concurrency, o.Peers)
	if err := f.pickTransports(cmd, local); err != nil {
		return o, w, err
	}
	if o.Model, err = bench.LookupModel(f.model); err != nil {
		return o, w, err
	}
	if o.Requests, err = f.readRequests(cmd); err != nil {
		return o, w, err
	}
	if o.ArenaBytes, err = f.arenaBytes(); err != nil {
		return o, w, err
	}
	if o.Connect != "" {
		_, err = local.Resolve(o.Connect)
	} else {
		o.Command, err = f.childCommand()
	}
	w = bench.Workload{
		Model: o.Model.Name, TP: o.TP, Producer: o.Producer, Consumer: o.Consumer, Tokens: f.tokens,
		Concurrency: o.Concurrency, Peers: o.Peers, Checksum: o.Checksum,
	}
	if f.trace != "" {
		w.Tokens, w.Trace = 0, filepath.Base(f.trace)
	}
	return o, w, cmp.Or(err, o.Check())
}

func (f *benchFlags) pickTransports(cmd *cobra.Command, local bench.Local) error {
	if !cmd.Flags().Changed("transport") {
		if f.transports = []string{"shm", "tcp", "nixl"}; f.Connect != "" {
			f.transports = f.transports[1:]
		}
	}
	for i, name := range f.transports {
		f.transports[i] = strings.ToLower(strings.TrimSpace(name))
	}
	if len(f.transports) == 0 || slices.Contains(f.transports, "") {
		return fmt.Errorf("--transport needs names, such as shm,tcp")
	}
	if info, err := os.Stat(f.program.path); err == nil && !info.IsDir() {
		if len(f.transports) > 1 && cmd.Flags().Changed("transport") {
			return fmt.Errorf("--path is one program, and --transport names %d", len(f.transports))
		}
		name, _, _ := f.program.find(cmd, f.transports[0]) // an error shows below
		f.transports = []string{name}
	}
	for _, name := range f.transports {
		if _, err := launch.Find(name, f.program.path); err != nil && !optionalTransport(cmd, name) {
			return err
		}
	}
	for _, s := range slices.Concat(local.PluginOptions, local.PluginEnv) {
		if s.Transport != "" && !slices.Contains(f.transports, s.Transport) {
			return fmt.Errorf("%s is set for %s, which is not among the transports (%s)", s.Key, s.Transport, strings.Join(f.transports, ", "))
		}
	}
	return nil
}

// optionalTransport reports whether a run goes on without this transport if it does not start.
func optionalTransport(cmd *cobra.Command, name string) bool {
	return name == "nixl" && !cmd.Flags().Changed("transport") && !cmd.Flags().Changed("path")
}

func (f *benchFlags) readRequests(cmd *cobra.Command) ([]bench.Request, error) {
	if cmd.Flags().Changed("requests") && (f.requests < 1 || f.requests > bench.MaxRequests) {
		return nil, fmt.Errorf("--requests is %d, and must be from 1 to %d", f.requests, bench.MaxRequests)
	}
	if f.trace == "" {
		if f.tokens < 1 || f.tokens > bench.MaxTokens {
			return nil, fmt.Errorf("--tokens is %d, and must be from 1 to %d", f.tokens, bench.MaxTokens)
		}
		return slices.Repeat([]bench.Request{{Tokens: f.tokens}}, cmp.Or(f.requests, 20)), nil
	}
	file, err := os.Open(f.trace)
	if err != nil {
		return nil, fmt.Errorf("--trace: %w", err)
	}
	defer file.Close()
	requests, err := bench.ReadTrace(file, cmp.Or(f.requests, 200))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", f.trace, err)
	}
	if len(requests) < f.requests {
		fmt.Fprintf(cmd.ErrOrStderr(), "%s has only %d requests\n", f.trace, len(requests))
	}
	return requests, nil
}

var benchSize = regexp.MustCompile(`^(\d{1,6}(?:\.\d+)?) ?([kmgt])(?:i|b|ib)?$`)

func (f *benchFlags) arenaBytes() (int, error) {
	if f.arena == "" {
		if f.trace != "" {
			return bench.DefaultArena, nil
		}
		return 0, nil
	}
	if m := benchSize.FindStringSubmatch(strings.ToLower(f.arena)); m != nil {
		number, _ := strconv.ParseFloat(m[1], 64) // the pattern admits only numbers
		unit := 1 << (10 * (1 + strings.Index("kmgt", m[2])))
		if size := int(number * float64(unit)); size > 0 {
			return size, nil
		}
	}
	return 0, fmt.Errorf("--arena is %q, and must be a size with a unit, such as 512MiB or 4GiB", f.arena)
}
