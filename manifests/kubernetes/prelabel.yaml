# Prelabels a volume of slides once. Build the image from docker/cpu.Dockerfile, and set its name and the two claims.
apiVersion: batch/v1
kind: Job
metadata:
  name: histolink-prelabel
spec:
  # Each new try skips the slides that are finished.
  backoffLimit: 3
  podFailurePolicy:
    rules:
      # Bad usage or input stays bad.
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: histolink
          image: histolink:0.1.0
          command: [histolink]
          args: [prelabel, /slides, --output=/results/prelabel, --workers=8]
          resources:
            requests: {cpu: "8", memory: 4Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: slides, mountPath: /slides, readOnly: true}
            - {name: results, mountPath: /results}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: slides
          persistentVolumeClaim: {claimName: slides, readOnly: true}
        - name: results
          persistentVolumeClaim: {claimName: histolink-results}
        - name: tmp
          emptyDir: {}
