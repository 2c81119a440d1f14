from histolink.cli import main

raise SystemExit(main())
