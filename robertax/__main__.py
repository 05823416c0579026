from robertax.cli.main import main

raise SystemExit(main())
