package outfall

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"
)

const defaultStartTimeout = 60 * time.Second

// Settings say which version of a service a consumer is, and how it reaches the route map.
type Settings struct {
	// Service is the service's name in the route map. If it is empty, the name is that of the baseline's group.
	Service string
	// Sandbox is the sandbox's id or name. If it is empty, the consumer is the baseline.
	Sandbox string
	// RoutesURL is the route map's URL, or a comma-separated list of its instances. If it is empty, a baseline
	// handles every record, and a sandbox refuses to start.
	RoutesURL string
	// Token is the route map's API token, if it requires one.
	Token string
	// StartTimeout is how long a starting sandbox waits to appear in the route map. Zero means 60 seconds.
	StartTimeout time.Duration
}

// SettingsFromEnv reads the settings from the environment. A blank variable counts as unset.
func SettingsFromEnv() Settings {
	return Settings{
		Service:   readVariable("OUTFALL_SERVICE"),
		Sandbox:   cmp.Or(readVariable("OUTFALL_SANDBOX"), readVariable("SIGNADOT_SANDBOX_NAME")),
		RoutesURL: readVariable("OUTFALL_ROUTES_URL"),
		Token:     readVariable("OUTFALL_API_TOKEN"),
	}
}

// String omits the token. It also omits the URL, which may contain a password by mistake.
func (s Settings) String() string {
	return fmt.Sprintf("service %q, sandbox %q", s.Service, s.Sandbox)
}

// GoString keeps the token out of the %#v format.
func (s Settings) GoString() string { return s.String() }

// LogValue keeps the token out of structured logs.
func (s Settings) LogValue() slog.Value { return slog.StringValue(s.String()) }

func readVariable(name string) string {
	return strings.TrimSpace(os.Getenv(name))
}
