package outfall

import (
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"
)

// These are Postgres's error codes for an object that does not exist.
const (
	undefinedSchema   = "3F000"
	undefinedFunction = "42883"
)

// explainSQLError wraps an error from one of Outfall's SQL functions, and adds the fix if the function is missing.
func explainSQLError(action string, err error) error {
	var failure *pgconn.PgError
	if errors.As(err, &failure) && (failure.Code == undefinedSchema || failure.Code == undefinedFunction) {
		return fmt.Errorf("%s: %w. Apply the output of `outfall sql` to this database", action, err)
	}
	return fmt.Errorf("%s: %w", action, err)
}
