"""What every tier needs: errors, settings, argument checks, deadlines and lifetime."""
